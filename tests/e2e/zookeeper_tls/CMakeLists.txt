foreach(suite InvalidFiles Handshakes Sessions)
  lockstep_python_test(ZooKeeperTls.${suite} tls_test.${suite})
endforeach()
