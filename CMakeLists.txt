cmake_minimum_required(VERSION 3.20)
project(treadle LANGUAGES NONE)

option(TREADLE_WERROR "Treat compiler warnings as errors" OFF)
set(TREADLE_SANITIZE "" CACHE STRING "Build with sanitizers, for this list of instruction sets")

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

include(native/prerequisites.cmake)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Contraction would let the compiler choose where to round, and so change bits between tiles.
add_compile_options(-Wall -Wextra -ffp-contract=off $<$<BOOL:${TREADLE_WERROR}>:-Werror>)
if(TREADLE_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  # Unrolled tiles would take many minutes to instrument.
  add_compile_options(${sanitizers} -O1 -g1 -DTREADLE_PLAIN_LOOPS=)
  add_link_options(${sanitizers})
else()
  add_compile_options(-O3)
endif()

add_subdirectory(native)
