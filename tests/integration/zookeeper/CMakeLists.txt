lockstep_test(zk_test
  SOURCES election_test.cc fixture.cc mirror_test.cc private_server_test.cc sequential_lock_test.cc
          contract_test.cc failover_test.cc handle_test.cc lock_kinds_test.cc session_test.cc
  LIBRARIES lockstep_simulated_zk lockstep_zookeeper "${ZOOKEEPER_MT_LIBRARY}")

lockstep_python_test(ZooKeeper.Ipv6OnlyHost ipv6_test)
