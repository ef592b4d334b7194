set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ../src/treadle/weights.py)
execute_process(COMMAND_ERROR_IS_FATAL ANY COMMAND
  ${Python_EXECUTABLE} ${CMAKE_CURRENT_SOURCE_DIR}/list_weight_types.py ${CMAKE_CURRENT_BINARY_DIR})
include_directories(${CMAKE_CURRENT_BINARY_DIR})

nanobind_add_module(_native STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS
  bindings.cpp runtime/checks.cpp runtime/cpu.cpp runtime/instruction_sets.cpp runtime/kv_cache.cpp
  runtime/program.cpp runtime/thread_pool.cpp)
target_include_directories(_native PRIVATE .)
target_link_libraries(_native PRIVATE Threads::Threads)
if(TARGET nanobind-static-abi3) # it counts on Python.h for stdio.h, which the stable ABI leaves out
  target_compile_options(nanobind-static-abi3 PUBLIC -includestdio.h)
endif()

# Its loops are unrolled and vectorised in the source, so -O3 would add only to the build's time.
if(NOT TREADLE_SANITIZE)
  set_source_files_properties(kernels/strips.cpp PROPERTIES COMPILE_OPTIONS -O2)
endif()

# Compiles the kernels for an instruction set. Add the oldest set first: of an inline
# library function that several objects define, the linker keeps the first copy.
function(add_kernels isa)
  set(sources kernels/strips.cpp kernels/kernels.cpp)
  if(TREADLE_SANITIZE AND NOT isa IN_LIST TREADLE_SANITIZE) # it only borrows a checked set's
    list(GET TREADLE_SANITIZE 0 checked)
    set(sources ${CMAKE_CURRENT_BINARY_DIR}/borrowed_${isa}.cpp)
    file(CONFIGURE OUTPUT ${sources} CONTENT [[
      #include "kernels/kernels.h"
      namespace treadle::@checked@ { extern const Kernels kKernels; }
      namespace treadle::@isa@ { extern const Kernels kKernels = @checked@::kKernels; }
    ]])
    set(ARGN "") # this runs as the module loads, on any processor
  endif()
  add_library(kernels_${isa} OBJECT ${sources})
  target_include_directories(kernels_${isa} PRIVATE .)
  target_compile_definitions(kernels_${isa} PRIVATE TREADLE_ISA=${isa}
    TREADLE_LAYER="kernels/vector/${isa}.h")
  target_compile_options(kernels_${isa} PRIVATE -fno-math-errno ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${isa})
endfunction()

# Ask the compiler: a Mac may be building for the other kind of processor.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" TREADLE_X86)
check_cxx_symbol_exists(__aarch64__ "" TREADLE_ARM)

add_kernels(portable -ftree-vectorize)
if(TREADLE_X86)
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  add_kernels(avxvnni -mavx2 -mavxvnni -mfma -mf16c)
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
  add_kernels(avx512bw ${avx512})
  add_kernels(avx512 ${avx512} -mavx512vnni)
elseif(TREADLE_ARM)
  add_kernels(neon -march=armv8.2-a+dotprod)
  if(NOT APPLE) # instruction_sets.cpp offers it on Linux alone
    add_kernels(i8mm -march=armv8.2-a+dotprod+i8mm)
  endif()
endif()

install(TARGETS _native LIBRARY DESTINATION treadle)

add_subdirectory(quantize)
add_subdirectory(guard)
