find_package(PkgConfig REQUIRED)
pkg_check_modules(HTTPLIB REQUIRED IMPORTED_TARGET cpp-httplib)

lockstep_test(data_plane_tests
  SOURCES abort_grace_test.cc conformance_test.cc fleet_test.cc mesh.cc sidecar_fixture.cc
    sidecar_test.cc traffic_step_test.cc
  LIBRARIES lockstep_test_cluster lockstep_agent lockstep_routing PkgConfig::HTTPLIB)

lockstep_test(sidecar_tests
  SOURCES abort_test.cc exhaustion_test.cc sidecar_access_log_test.cc sidecar_counts_test.cc
    sidecar_fixture.cc
  LIBRARIES lockstep_agent)
