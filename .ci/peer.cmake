# Shortens llama-cpp-python's build. CI compares values with it, never speed, and ggml, which does
# all its arithmetic, is built as usual.
set(LLAMA_BUILD_COMMON OFF) # the Python package never loads this library

function(compile_quickly)
  foreach(library llama mtmd)
    target_compile_options(${library} PRIVATE -Og)
  endforeach()
endfunction()
cmake_language(DEFER DIRECTORY ${CMAKE_SOURCE_DIR} CALL compile_quickly)
