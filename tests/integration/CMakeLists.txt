# Debian's own Python, since another on the PATH would not see its python3-* packages.
set(LOCKSTEP_PYTHON /usr/bin/python3 CACHE FILEPATH "The Python that runs the tests")

# lockstep_python_test(NAME CASE): CASE is a module in the current directory, a class or a method.
function(lockstep_python_test name case)
  add_test(NAME ${name} COMMAND "${LOCKSTEP_PYTHON}" -B -m unittest --verbose ${case}
    WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
  # Longer than the harness's own timeouts: a case that ctest kills cannot stop its processes.
  set_tests_properties(${name} PROPERTIES TIMEOUT 900 ENVIRONMENT
    "PYTHONPATH=${PROJECT_SOURCE_DIR}/tests/support/python;LOCKSTEP_BUILD_DIR=${PROJECT_BINARY_DIR}")
endfunction()

add_subdirectory(access)
add_subdirectory(cache)
add_subdirectory(daemons)
add_subdirectory(data)
add_subdirectory(demo)
add_subdirectory(drill)
add_subdirectory(lock)
add_subdirectory(manual)
add_subdirectory(monitoring)
add_subdirectory(packaging)
add_subdirectory(programs)
add_subdirectory(recovery)
add_subdirectory(routing)
add_subdirectory(transparency)
add_subdirectory(unmodified)
add_subdirectory(upgrade)
add_subdirectory(watch)
add_subdirectory(zk)
