nanobind_add_module(_quantize NOMINSIZE module.cpp formats.cpp)
install(TARGETS _quantize LIBRARY DESTINATION treadle)
