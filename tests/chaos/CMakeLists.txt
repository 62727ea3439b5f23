# After the two faults that run alone, this seed overlaps a long and a short hang of a service, a
# frozen agent, a cut-off gateway and the loss of ZooKeeper's leader.
add_test(NAME Drill.ShortRunKeepsInvariants
  COMMAND "${PROJECT_SOURCE_DIR}/scripts/drill" --no-build --faults 7 --seed 1402)
# These faults kill each kind of process, in different phases of a swap.
add_test(NAME Drill.ShortBlueGreenRunKeepsInvariants
  COMMAND "${PROJECT_SOURCE_DIR}/scripts/drill" --no-build --blue-green --faults 7 --seed 257)
# Longer than the drill's own timeouts: a drill that ctest kills cannot stop its processes.
set_tests_properties(Drill.ShortRunKeepsInvariants Drill.ShortBlueGreenRunKeepsInvariants PROPERTIES
  ENVIRONMENT "LOCKSTEP_BUILD_DIR=${PROJECT_BINARY_DIR}" TIMEOUT 1800)

lockstep_python_test(Drill.FailureClassification failure_classification_test)
