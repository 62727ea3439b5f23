#include "sdk/examples/search/node.h"

#include <httplib.h>
#include <sys/socket.h>

#include <future>
#include <memory>

#include "common/base/error.h"
#include "common/base/files.h"
#include "sdk/examples/search/index.h"
#include "sdk/routing/agent_link.h"
#include "sdk/routing/versioned_data.h"

namespace search {
namespace {

namespace fs = std::filesystem;
using Clock = std::chrono::steady_clock;

constexpr const char* kHookVersionHeader = "Lockstep-Hook-Version";
constexpr const char* kHookDataPathHeader = "Lockstep-Hook-Data-Path";

class Node {
 public:
  Node(NodeOptions options, VersionLoader load_version)
      : options_(std::move(options)),
        load_version_(std::move(load_version)),
        link_(options_.data_dir) {
    // After a restart the service resumes on the data that it had, even with no agent.
    if (fs::exists(GetCurrentPath())) Reload();
    LoadBlueGreenVersions();
  }

  Reply Search(const std::string& query, const std::string& stamp) {
    // The agent swaps no data while the ticket exists, so get it before accessing the data.
    lockstep::Ticket ticket = link_.gate().Enter(options_.unpaired ? lockstep::kAnyVersion : stamp);
    if (!ticket) return {lockstep::kRefusalStatus, "refused", std::string(ticket.stamp())};
    const std::shared_ptr<const LoadedData> data = data_.Get(ticket);
    if (!data) return {lockstep::kRefusalStatus, "the request's version is not loaded"};

    Reply reply = data->handler(query, ticket, link_.router());
    // A rollout compares the error rates of the versions. An exception would count by itself.
    if (reply.status >= 500) ticket.MarkError();
    reply.stamp = ticket.stamp();
    return reply;
  }

  // The agent calls this with the gate closed and drained, so the old data can be freed first.
  Reply Reload() {
    data_.UnloadAll();
    const std::string version = ReadCurrentVersion();
    if (version.empty()) return {500, GetCurrentPath().string() + " does not exist"};
    return Load(version, GetVersionPath(version));
  }

  // Requests on the other versions continue meanwhile.
  Reply Load(const std::string& version, const fs::path& version_directory) {
    if (version.empty() || version_directory.empty())
      return {400, fmt::format("{} and {} are required", kHookVersionHeader, kHookDataPathHeader)};
    try {
      data_.Load(version, [&] {
        fmt::print(stderr, "loading {}\n", version);
        return LoadedData{load_version_(version_directory),
                          Clock::now() + options_.warm_up_duration};
      });
      return {200, "loaded"};
    } catch (const std::exception& error) {
      fmt::print(stderr, "cannot load the index: {}\n", error.what());
      return {500, error.what()};
    }
  }

  Reply Unload(const std::string& version) {
    if (version.empty()) return {400, fmt::format("{} is required", kHookVersionHeader)};
    fmt::print(stderr, "unloading {}\n", version);
    data_.Unload(version);
    return {200, "unloaded"};
  }

  [[nodiscard]] Reply CheckHealth(std::string version) const {
    if (version.empty()) version = ReadCurrentVersion();
    const std::shared_ptr<const LoadedData> data = data_.Find(version);
    if (!data) return {503, "the version is not loaded"};
    if (Clock::now() < data->warm_up_end) return {503, "warming up"};
    return {200, "loaded " + version};
  }

 private:
  struct LoadedData {
    RequestHandler handler;
    Clock::time_point warm_up_end;
  };

  [[nodiscard]] fs::path GetCurrentPath() const { return options_.data_dir / kDataset / "current"; }

  [[nodiscard]] fs::path GetVersionPath(const std::string& version) const {
    return options_.data_dir / kDataset / "versions" / version;
  }

  // `current` links to versions/<version>. Returns an empty string if it does not exist.
  [[nodiscard]] std::string ReadCurrentVersion() const {
    std::error_code ignored;
    return fs::canonical(GetCurrentPath(), ignored).filename();
  }

  // The agent does not repeat the load hook after a restart of the service. This loads both
  // versions, because a promotion may have changed `current` since it was read.
  void LoadBlueGreenVersions() {
    const fs::path path = options_.data_dir / lockstep::kRoutingConfigFileName;
    if (!fs::exists(path)) return;
    try {
      const lockstep::RoutingConfig config =
          lockstep::DecodeRoutingConfig(lockstep::ReadFile(path, lockstep::kMaxRoutingConfigBytes));
      if (config.standby_outbound_versions.empty()) return;
      for (const auto* versions : {&config.outbound_versions, &config.standby_outbound_versions}) {
        if (const auto found = versions->find(kDataset); found != versions->end())
          Load(found->second, GetVersionPath(found->second));
      }
    } catch (const std::exception& error) {
      fmt::print(stderr, "cannot read the standby version from {}: {}\n", path.string(),
                 error.what());
    }
  }

  const NodeOptions options_;
  const VersionLoader load_version_;
  lockstep::AgentLink link_;
  lockstep::VersionedData<LoadedData> data_{kDataset};
};

void WriteResponse(const Reply& reply, httplib::Response& response) {
  response.status = reply.status;
  if (!reply.stamp.empty()) response.set_header(lockstep::kVersionHeader, reply.stamp);
  response.set_content(reply.body, "text/plain");
}

// Returns the port.
int BindServer(httplib::Server& server, const std::string& host, int port) {
  // The library's defaults would let two services share a port, and queue only five connections.
  int listen_fd = -1;
  server.set_socket_options([&listen_fd](int socket) {
    const int enabled = 1;
    ::setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &enabled, sizeof(enabled));
    listen_fd = socket;
  });
  const int bound_port =
      port == 0 ? server.bind_to_any_port(host) : (server.bind_to_port(host, port) ? port : -1);
  server.set_socket_options(nullptr);
  if (bound_port < 0 || ::listen(listen_fd, SOMAXCONN) != 0) {
    lockstep::ThrowFailure("cannot listen on {}:{}", host, port);
  }
  return bound_port;
}

}  // namespace

void RunNode(const NodeOptions& options, const VersionLoader& load_version,
             const std::function<void()>& wait_for_stop) {
  Node node(options, load_version);
  httplib::Server server;
  server.Get("/search", [&](const httplib::Request& request, httplib::Response& response) {
    const std::string stamp = request.get_header_value(lockstep::kVersionHeader);
    WriteResponse(node.Search(request.get_param_value("q"), stamp), response);
  });
  // The hooks stay outside the gate, which may be closed when the agent calls them.
  server.Post("/reload", [&](const httplib::Request&, httplib::Response& response) {
    WriteResponse(node.Reload(), response);
  });
  server.Post("/load", [&](const httplib::Request& request, httplib::Response& response) {
    WriteResponse(node.Load(request.get_header_value(kHookVersionHeader),
                            request.get_header_value(kHookDataPathHeader)),
                  response);
  });
  server.Post("/unload", [&](const httplib::Request& request, httplib::Response& response) {
    WriteResponse(node.Unload(request.get_header_value(kHookVersionHeader)), response);
  });
  server.Get("/health", [&](const httplib::Request& request, httplib::Response& response) {
    WriteResponse(node.CheckHealth(request.get_header_value(kHookVersionHeader)), response);
  });
  fmt::print("listening on {}:{}\n", options.host, BindServer(server, options.host, options.port));

  const auto server_task = std::async(std::launch::async, [&] { server.listen_after_bind(); });
  wait_for_stop();
  // The server ignores a stop that comes before it has started.
  do {
    server.stop();
  } while (server_task.wait_for(std::chrono::milliseconds(10)) != std::future_status::ready);
}

}  // namespace search
