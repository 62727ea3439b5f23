#include "tests/support/test_utils.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <thread>

#include "common/base/identity.h"

namespace lockstep::test {
namespace {

Fd CreateTcpSocket(int socket_flags) {
  return Fd(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC | socket_flags, 0));
}

// `socket_function` is bind or connect. Returns whether it succeeded.
bool CallWithLoopbackAddress(decltype(::connect) socket_function, const Fd& socket, int port) {
  const sockaddr_in address{
      .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
  return socket_function(socket.get(), reinterpret_cast<const sockaddr*>(&address),
                         sizeof(address)) == 0;
}

}  // namespace

TempDirectory::TempDirectory()
    : path_(fs::temp_directory_path() / ("lockstep-test-" + GenerateRandomId())) {
  fs::create_directory(path_);
}

TempDirectory::~TempDirectory() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

ReservedPort::ReservedPort() : socket_(CreateTcpSocket(0)) {
  sockaddr_in address{};
  socklen_t size = sizeof(address);
  if (!CallWithLoopbackAddress(::bind, socket_, 0) ||
      ::getsockname(socket_.get(), reinterpret_cast<sockaddr*>(&address), &size) != 0) {
    ThrowFileError("reserve", "a loopback port");
  }
  EnableSocketOption(socket_, SOL_SOCKET, SO_REUSEADDR);
  number_ = ntohs(address.sin_port);
}

std::string ReservedPort::address() const { return "127.0.0.1:" + std::to_string(number_); }

Fd ListenOnLoopback(const ReservedPort& port, int socket_flags) {
  Fd socket = CreateTcpSocket(socket_flags);
  EnableSocketOption(socket, SOL_SOCKET, SO_REUSEADDR);
  if (!CallWithLoopbackAddress(::bind, socket, port.number()) ||
      ::listen(socket.get(), SOMAXCONN) != 0) {
    ThrowFileError("listen on", port.address());
  }
  return socket;
}

Fd ConnectToLoopback(int port, int socket_flags) {
  Fd socket = CreateTcpSocket(socket_flags);
  if (!CallWithLoopbackAddress(::connect, socket, port) && errno != EINPROGRESS)
    ThrowFileError("connect to", "127.0.0.1:" + std::to_string(port));
  return socket;
}

void EnableSocketOption(const Fd& socket, int level, int option) {
  const int enabled = 1;
  ::setsockopt(socket.get(), level, option, &enabled, sizeof(enabled));
}

void WriteTestFile(const fs::path& path, std::string_view content) {
  fs::create_directories(path.parent_path());
  std::ofstream(path, std::ios::binary) << content;
}

std::string ReadFileOrEmpty(const fs::path& path) {
  std::ostringstream content;
  content << std::ifstream(path, std::ios::binary).rdbuf();
  return content.str();
}

int ReadHaproxyPid(const fs::path& data_directory) {
  return std::atoi(ReadFileOrEmpty(data_directory / ".lockstep/haproxy/haproxy.pid").c_str());
}

bool WaitUntil(const std::function<bool()>& condition) {
  const auto deadline = std::chrono::steady_clock::now() + kWaitTimeout;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return true;
}

}  // namespace lockstep::test
