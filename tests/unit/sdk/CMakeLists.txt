lockstep_test(routing_test SOURCES routing_test.cc LIBRARIES lockstep_routing)
lockstep_test(cache_test SOURCES cache_test.cc LIBRARIES lockstep_cache_net)
