# The fuzzers need Clang, which then compiles against GCC 16's standard library.
if(NOT LOCKSTEP_SANITIZE STREQUAL fuzzer
    AND NOT (CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 16))
  message(FATAL_ERROR
    "Lockstep needs GCC 16 or later, but ${CMAKE_CXX_COMPILER} is ${CMAKE_CXX_COMPILER_ID} "
    "${CMAKE_CXX_COMPILER_VERSION}. Set CXX to a newer g++, and delete ${CMAKE_BINARY_DIR}/CMakeCache.txt.")
endif()

# A parent project chooses these settings itself.
if(PROJECT_IS_TOP_LEVEL)
  if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
  endif()
  set(CMAKE_CXX_FLAGS_RELEASE "-O2")
  # For the first scripts/demo. -Og halves the compile time. Warnings, GCC's garbage collection and
  # a cold ccache each cost a few percent. The setting is not cached, so the next configuration is
  # optimised again. The quick-build file tells the script which kind of build this is.
  if(LOCKSTEP_QUICK_BUILD)
    set(CMAKE_CXX_FLAGS_RELEASE "-Og -w --param=ggc-min-heapsize=1000000")
    file(TOUCH "${PROJECT_BINARY_DIR}/quick-build")
  else()
    file(REMOVE "${PROJECT_BINARY_DIR}/quick-build")
    find_program(CCACHE ccache)
    if(CCACHE)
      set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
    endif()
  endif()
  unset(LOCKSTEP_QUICK_BUILD CACHE)
  set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
endif()

set(CMAKE_CXX_STANDARD 26)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)

# Most of a file's compile time goes to standard headers and templates, so the files of a target
# are compiled together. Their anonymous namespaces merge, and must not define a name twice.
option(LOCKSTEP_UNITY_BUILD "Compile the source files of a target together" ON)
set(CMAKE_UNITY_BUILD ${LOCKSTEP_UNITY_BUILD})
set(CMAKE_UNITY_BUILD_BATCH_SIZE 20)

# Designated initializers leave fields at their defaults on purpose.
add_compile_options(-Wall -Wextra -Wshadow -Wno-missing-field-initializers)
# In a unity build, GCC takes each source file for a header, and warns of lambdas in its coroutines.
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
if(LOCKSTEP_WERROR)
  add_compile_options(-Werror)
endif()

if(LOCKSTEP_SANITIZE)
  set(sanitize_address -fsanitize=address,undefined -fno-sanitize-recover=all)
  # TSan does not support the memory fences that Asio uses in addition to its locks.
  set(sanitize_thread -fsanitize=thread $<$<CXX_COMPILER_ID:GNU>:-Wno-tsan>)
  set(sanitize_fuzzer ${sanitize_address} -fsanitize=fuzzer-no-link)
  if(NOT sanitize_${LOCKSTEP_SANITIZE})
    message(FATAL_ERROR "LOCKSTEP_SANITIZE is address, thread or fuzzer")
  endif()
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1 -D_GLIBCXX_ASSERTIONS")
  add_compile_options(${sanitize_${LOCKSTEP_SANITIZE}})
  add_link_options(${sanitize_${LOCKSTEP_SANITIZE}})
endif()

# Headers are included by their path from the top of the project.
function(lockstep_library name)
  add_library(${name} STATIC ${ARGN})
  target_include_directories(${name} PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>")
endfunction()

# Adds an installed program. It links libstdc++ statically, because Debian 12's is older than GCC
# 16's. Those symbols are not exported, so Debian's C++ libraries use only the system's copy.
function(lockstep_program name)
  add_executable(${name} ${ARGN})
  target_compile_definitions(${name} PRIVATE LOCKSTEP_VERSION="${PROJECT_VERSION}")
  if(NOT LOCKSTEP_SANITIZE)
    target_link_options(${name} PRIVATE -static-libstdc++ LINKER:--exclude-libs,libstdc++.a)
  endif()
endfunction()

# Adds a library that services link, perhaps into a shared library. lockstep_NAME is installed as
# Lockstep::NAME.
function(lockstep_sdk_library name)
  lockstep_library(${name} ${ARGN})
  string(REPLACE lockstep_ "" short_name ${name})
  add_library(Lockstep::${short_name} ALIAS ${name})
  set_target_properties(${name} PROPERTIES EXPORT_NAME ${short_name} POSITION_INDEPENDENT_CODE ON)
  # The installed headers require only C++20.
  target_compile_features(${name} PUBLIC cxx_std_20)
  # Otherwise position-independent code would prevent inlining within a file.
  target_compile_options(${name} PRIVATE -fno-semantic-interposition)
  if(NOT PROJECT_IS_TOP_LEVEL)
    # Suppress the parent project's warnings in our headers.
    set_target_properties(${name} PROPERTIES SYSTEM ON)
  endif()
  set_property(GLOBAL APPEND PROPERTY LOCKSTEP_SDK_LIBRARIES ${name})
endfunction()
