nanobind_add_module(_quantize STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS module.cpp formats.cpp)
install(TARGETS _quantize LIBRARY DESTINATION treadle)
