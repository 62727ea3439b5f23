lockstep_test(access_tests
  SOURCES host_test.cc identities_test.cc
  LIBRARIES lockstep_test_cluster)

lockstep_python_test(Access.SafeDefaults safe_defaults_test)
