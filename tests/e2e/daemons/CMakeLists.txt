foreach(suite Logs Readiness Restarts)
  lockstep_python_test(Daemons.${suite} daemons_test.${suite})
endforeach()
