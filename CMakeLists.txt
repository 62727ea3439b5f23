cmake_minimum_required(VERSION 4.4)
project(Lockstep VERSION 0.2.0 LANGUAGES CXX)

# Inside another project, the default is the routing SDK alone.
include(CMakeDependentOption)
option(LOCKSTEP_PROGRAMS "Build lockstep and lockstep-agent" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_CACHE "Build the cache library" ${PROJECT_IS_TOP_LEVEL})
cmake_dependent_option(LOCKSTEP_TESTS "Build the tests and benchmarks" ${PROJECT_IS_TOP_LEVEL}
  "LOCKSTEP_PROGRAMS;LOCKSTEP_CACHE" OFF)
cmake_dependent_option(LOCKSTEP_EXAMPLES "Build the example services" ${PROJECT_IS_TOP_LEVEL}
  "LOCKSTEP_PROGRAMS;LOCKSTEP_CACHE" OFF)
option(LOCKSTEP_WERROR "Treat warnings as errors" OFF)
set(LOCKSTEP_SANITIZE "" CACHE STRING "address (with undefined), thread or fuzzer")

include(cmake/Toolchain.cmake)
include(cmake/Dependencies.cmake)

add_subdirectory(common)
add_subdirectory(sdk)
if(LOCKSTEP_PROGRAMS)
  add_subdirectory(coordinator)
  add_subdirectory(agent)
endif()

if(PROJECT_IS_TOP_LEVEL)
  include(GNUInstallDirs)
  add_subdirectory(packaging)
endif()

if(LOCKSTEP_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
