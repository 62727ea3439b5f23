foreach(suite Forwarding SourceKinds OriginGone Faults Limits)
  lockstep_python_test(Peers.${suite} transfer_test.${suite})
endforeach()
lockstep_python_test(Peers.Server server_test)
