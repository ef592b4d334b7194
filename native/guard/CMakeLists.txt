nanobind_add_module(_guard STABLE_ABI NB_SUPPRESS_WARNINGS module.cpp)
install(TARGETS _guard LIBRARY DESTINATION treadle)
