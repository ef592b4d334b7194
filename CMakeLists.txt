cmake_minimum_required(VERSION 3.20)
project(treadle LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
option(TREADLE_WERROR "Treat compiler warnings as errors" OFF)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

# Contraction would let the compiler choose where to round, and so change bits between tiles.
add_compile_options(-O3 -Wall -Wextra -ffp-contract=off $<$<BOOL:${TREADLE_WERROR}>:-Werror>)

add_subdirectory(native)
