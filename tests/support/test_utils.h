// Temporary directories, loopback ports and sockets, file helpers and polling for tests.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "common/base/files.h"
#include "common/base/units.h"

namespace lockstep::test {

// Long enough for a loaded machine. Only a failing test waits this long.
inline constexpr Duration kWaitTimeout = std::chrono::seconds(45);

// Creates a temporary directory, and removes it recursively on destruction.
class TempDirectory {
 public:
  TempDirectory();
  TempDirectory(const TempDirectory&) = delete;
  TempDirectory& operator=(const TempDirectory&) = delete;
  ~TempDirectory();

  [[nodiscard]] const fs::path& path() const { return path_; }
  fs::path operator/(const fs::path& name) const { return path_ / name; }

 private:
  fs::path path_;
};

// A free loopback port. It stays bound, so that the kernel assigns it to no other socket, but a
// server that sets SO_REUSEADDR can listen on it. Until one does, connections are refused.
class ReservedPort {
 public:
  ReservedPort();
  [[nodiscard]] int number() const { return number_; }
  [[nodiscard]] std::string address() const;

 private:
  Fd socket_;
  int number_ = 0;
};

// `socket_flags` may be SOCK_NONBLOCK. Both throw an Error on failure.
Fd ListenOnLoopback(const ReservedPort& port, int socket_flags = 0);
Fd ConnectToLoopback(int port, int socket_flags = 0);

// Sets a boolean option, such as TCP_NODELAY.
void EnableSocketOption(const Fd& socket, int level, int option);

// Creates any missing parent directories.
void WriteTestFile(const fs::path& path, std::string_view content);

std::string ReadFileOrEmpty(const fs::path& path);

// Returns the process id in the pid file of the agent's HAProxy, or 0 if there is no such file.
int ReadHaproxyPid(const fs::path& data_directory);

// Polls until `condition` is true. Returns false after kWaitTimeout.
[[nodiscard]] bool WaitUntil(const std::function<bool()>& condition);

}  // namespace lockstep::test
