function(add_packaging_test name)
  add_test(NAME Packaging.${name} COMMAND ${ARGN} WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}")
  # With a cold ccache, one of them builds the programs.
  set_tests_properties(Packaging.${name} PROPERTIES TIMEOUT 1200
    ENVIRONMENT "LOCKSTEP_BUILD_DIR=${PROJECT_BINARY_DIR};LOCKSTEP_WERROR=${LOCKSTEP_WERROR}")
endfunction()

lockstep_python_test(Packaging.Schemas schemas_test)

# Libraries built with a sanitizer cannot be linked into an ordinary project.
if(NOT LOCKSTEP_SANITIZE)
  add_packaging_test(CleanRoot ./clean_root_test.sh)
  add_packaging_test(Debian ./debian_test.sh)
  add_packaging_test(FromGit ./git_test.sh)
  set_tests_properties(Packaging.CleanRoot PROPERTIES SKIP_RETURN_CODE 77)
endif()
