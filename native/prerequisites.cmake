# Finds the compiler and Python's headers. If either is missing, says what to install.
include(CheckLanguage)
include(CheckSourceCompiles)

# CMake prints indented lines as they are, and wraps the others.
string(CONCAT how_to_get_a_compiler
  " Treadle needs GCC 11, Clang 16, Xcode 16 or later. Install one, and try again:\n"
  "   Debian, Ubuntu, WSL2:  sudo apt install g++\n"
  "   Fedora, RHEL:          sudo dnf install gcc-c++\n"
  "   macOS:                 xcode-select --install\n"
  " To choose among several compilers, set CXX, as in CXX=g++-12.")

if(WIN32)
  message(FATAL_ERROR " On Windows, Treadle runs in WSL2: run `wsl --install`, and install it there.")
endif()

check_language(CXX)
if(NOT CMAKE_CXX_COMPILER)
  unset(CMAKE_CXX_COMPILER CACHE) # so that the next try looks again
  message(FATAL_ERROR " No working C++ compiler was found.\n${how_to_get_a_compiler}")
endif()
enable_language(CXX)

# The parts of C++20 that compilers and their libraries were last to get.
if(cxx_std_20 IN_LIST CMAKE_CXX_COMPILE_FEATURES)
  check_source_compiles(CXX [[
    #include <algorithm>
    #include <atomic>
    #include <bit>
    #include <span>
    enum class Kind { kOne };
    int main() {
      using enum Kind;
      int pair[] = {std::bit_cast<int>(kOne), 1};
      std::atomic<int>(*std::ranges::find(std::span(pair), 1)).wait(0);
      const auto [first, second] = pair;
      return [&] { return first * second; }();
    }]] TREADLE_HAS_CXX20)
endif()
if(NOT TREADLE_HAS_CXX20)
  unset(TREADLE_HAS_CXX20 CACHE)
  message(FATAL_ERROR " ${CMAKE_CXX_COMPILER} (${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION})"
    " is too old: it lacks parts of C++20.\n${how_to_get_a_compiler}")
endif()

find_package(Python 3.11 COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(NOT Python_FOUND)
  message(FATAL_ERROR
    " Treadle needs the headers of Python 3.11 or later. Install them, and try again:\n"
    "   Debian, Ubuntu, WSL2:  sudo apt install python3-dev\n"
    "   Fedora, RHEL:          sudo dnf install python3-devel")
endif()
