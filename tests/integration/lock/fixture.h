// Fixture that runs `lockstep lock` with commands that block until the test ends them.
#pragma once

#include <string>

#include "tests/integration/programs/cluster.h"

namespace lockstep::test {

class LockCommand : public Cluster {
 protected:
  // The command writes "start <job>" to the journal, and "end <job>" after FinishJob(). It ignores
  // SIGTERM, as does a child that it starts in another session. If a process of any other job is
  // running when it starts, it also writes "overlaps <other job>".
  ChildProcess& StartJob(const std::string& job, const StringList& lock_arguments);
  [[nodiscard]] bool WaitForJobStart(const std::string& job) const;
  void FinishJob(const std::string& job);

  // Whether the job's command or its child exists.
  [[nodiscard]] bool IsJobRunning(const std::string& job) const;

  // Starts the script `file` from this source directory.
  std::unique_ptr<ChildProcess> StartPython(const std::string& script_name,
                                            const StringList& arguments);
};

}  // namespace lockstep::test
