#include "common/zookeeper/private_server.h"

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <thread>

#include "common/base/error.h"
#include "common/base/files.h"
#include "common/base/identity.h"
#include "common/zookeeper/server_selector.h"

namespace lockstep::zk {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;

constexpr const char* kServerJar = "/usr/share/java/zookeeper.jar";
constexpr const char* kLoggerJar = "/usr/share/java/slf4j-simple.jar";
constexpr auto kStartTimeout = std::chrono::seconds(60);

tcp::endpoint RequireFreeLoopbackEndpoint(const Address& address) {
  boost::system::error_code error;
  const auto ip =
      asio::ip::make_address(address.host == "localhost" ? "127.0.0.1" : address.host, error);
  if (error || !ip.is_loopback()) {
    ThrowInvalidInput("a private ZooKeeper listens on loopback only, such as 127.0.0.1, not on {}",
                      address.host);
  }
  tcp::endpoint endpoint(ip, address.port);
  try {
    asio::io_context context;
    const tcp::acceptor probe(context, endpoint);
  } catch (const boost::system::system_error& bind_error) {
    ThrowInvalidInput(
        "cannot start a private ZooKeeper on {}:{}: {}; choose another port with --zk",
        address.host, address.port, bind_error.code().message());
  }
  return endpoint;
}

}  // namespace

PrivateServer::PrivateServer(const Options& options) {
  if (!fs::exists(kServerJar)) {
    ThrowInvalidInput("{} is missing; install it with: apt-get install zookeeper", kServerJar);
  }
  const tcp::endpoint endpoint = RequireFreeLoopbackEndpoint(options.address);
  const fs::path directory = fs::absolute(options.directory);
  // An existing directory may have other uses, so only its "data" subdirectory is made private.
  if (!fs::is_directory(directory)) CreatePrivateDirectory(directory);
  CreatePrivateDirectory(directory / "data");
  WriteFile(
      directory / "zoo.cfg",
      fmt::format("tickTime={}\nmaxSessionTimeout=600000\ndataDir=data\n"
                  "clientPortAddress={}\nclientPort={}\nmaxClientCnxns=0\n"
                  "clientPortListenBacklog=1024\nadmin.enableServer=false\n"
                  "4lw.commands.whitelist=srvr,mntr\n",
                  options.tick_time.count(), endpoint.address().to_string(), endpoint.port()));
  // Avoids the server's DNS lookup of the local host name, which can take seconds.
  WriteFile(directory / "hosts", fmt::format("127.0.0.1 localhost {}\n", GetHostName()));

  const fs::path log_path = directory / "zookeeper.log";
  process_.emplace(
      std::vector<std::string>{
          "setpriv", "--pdeathsig", "KILL", "env", "--chdir", directory, "java", "-Xmx512m",
          "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Djdk.net.hosts.file=hosts",
          "-Dorg.slf4j.simpleLogger.defaultLogLevel=error", "-Dzookeeper.preAllocSize=4096", "-cp",
          fmt::format("{}:{}", kLoggerJar, kServerJar),
          "org.apache.zookeeper.server.ZooKeeperServerMain", "zoo.cfg"},
      log_path);

  const auto deadline = std::chrono::steady_clock::now() + kStartTimeout;
  const std::string socket_address(reinterpret_cast<const char*>(endpoint.data()), endpoint.size());
  // The port opens before the server is serving, and a client that connects in between can hang.
  while (ProbeOnce({Endpoint{.socket_address = socket_address}}) != ProbeResult::kServing) {
    if (process_->Poll() || std::chrono::steady_clock::now() > deadline) {
      ThrowFailure("the private ZooKeeper did not start:\n{}",
                   ReadFile(log_path, size_t{16} << 20));
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

}  // namespace lockstep::zk
