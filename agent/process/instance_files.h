// The files of one instance, which its agent and its supervisor share. Holds only paths.
#pragma once

#include <string>

#include "common/base/files.h"

namespace lockstep {

struct InstanceFiles {
  // `table_directory` is from GetProcessDirectory().
  InstanceFiles(const fs::path& table_directory, size_t index)
      : directory(table_directory / std::to_string(index)) {}

  // Replaces `previous_output` with `output`, if that exists.
  void RotateOutput() const {
    std::error_code ignored;
    fs::rename(output, previous_output, ignored);
  }

  fs::path directory;
  fs::path lock = directory / "lock";  // A supervisor holds an exclusive flock on it.
  fs::path supervisor_pid = directory / "supervisor.pid";
  fs::path supervisor_errors = directory / "supervisor.log";
  fs::path service_pid = directory / "service.pid";
  fs::path exit_code = directory / "exit-code";  // Exists once the service has exited by itself.
  fs::path output = directory / "output.log";
  fs::path previous_output = directory / "output.log.1";
};

}  // namespace lockstep
