add_executable(cache_worker worker.cc)
target_link_libraries(cache_worker PRIVATE
  Lockstep::cache_backends Lockstep::cache_stores Boost::headers nlohmann_json::nlohmann_json)
set_target_properties(cache_worker PROPERTIES
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/tests")

foreach(component redis memcached mysql mongodb)
  if(NOT TARGET lockstep_cache_${component} OR NOT LOCKSTEP_EXAMPLES)
    message(STATUS "The cache's server tests need all of its components, and the examples")
    return()
  endif()
endforeach()

# The cases of one class share their servers, so each class is one test.
foreach(suite
    backends_test.OnCluster backends_test.OnMemcached backends_test.OnRedis
    counting_test.Counting
    examples_test.CacheTool examples_test.Rollouts
    history_test.Checker history_test.MariadbHistories history_test.MongodbHistories
    stores_test.OnStandaloneMongodb stores_test.OnMariadb stores_test.OnMongodb
    terms_test.ClusterTerms terms_test.StandaloneTerms)
  string(REGEX REPLACE ".*\\." "Cache." name ${suite})
  lockstep_python_test(${name} ${suite})
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "\nOK \\(skipped")
endforeach()
