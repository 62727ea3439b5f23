# With -DLOCKSTEP_SANITIZE=fuzzer these are libFuzzer programs; otherwise, quick seeded tests.
if(LOCKSTEP_SANITIZE STREQUAL fuzzer)
  add_library(fuzz_driver OBJECT entry.cc)
  target_link_options(fuzz_driver INTERFACE -fsanitize=fuzzer)
else()
  add_library(fuzz_driver OBJECT entry.cc random_driver.cc)
endif()
target_link_libraries(fuzz_driver PUBLIC lockstep_base)

foreach(name manifest text znode)
  add_executable(${name}_fuzz ${name}_fuzz.cc)
  target_link_libraries(${name}_fuzz PRIVATE fuzz_driver lockstep_agent lockstep_coordinator)
  set_target_properties(${name}_fuzz PROPERTIES
    RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")
  add_test(NAME Fuzz.${name} COMMAND ${name}_fuzz)
endforeach()
