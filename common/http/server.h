// A minimal asynchronous HTTP server that runs on the loop's thread. It serves one request per
// connection, and limits the number of connections, their duration and the header size.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "common/routing/names.h"
#include "common/runtime/asio_loop.h"

namespace lockstep {

struct HttpRequest {
  std::string method;
  std::string path;
  std::multimap<std::string, std::string> query;  // Percent-decoded.
  bool has_foreign_host = false;  // Received on a loopback port with a non-local Host header.

  // Returns the query parameter `name`, or "" if it is absent.
  [[nodiscard]] std::string GetParameter(const std::string& name) const;
};

struct HttpResponse {
  int status = 200;
  std::string body;
  std::string content_type = "text/plain; charset=utf-8";
};

// Returns an error response if `request` must not receive fleet data: its Host header is foreign,
// or its method is not GET or HEAD. Probe endpoints skip this check, since load balancers send
// arbitrary methods and Host headers.
std::optional<HttpResponse> ValidateRequest(const HttpRequest& request);

// For /healthz. Returns 200 even without ZooKeeper: a failing probe would restart the whole fleet,
// which would not restore ZooKeeper.
inline HttpResponse MakeHealthResponse(bool zookeeper_connected) {
  return {200, zookeeper_connected ? "ok\n" : "ok, but waiting for ZooKeeper\n"};
}

// Must be called once, on the loop, during or after the handler.
using RespondCallback = std::function<void(HttpResponse)>;
using HttpHandler = std::function<void(const HttpRequest&, const RespondCallback&)>;

// Serves until the result is destroyed. Throws if it cannot listen on `address`. An exception from
// `handler` becomes status 500.
[[nodiscard]] Subscription ServeHttp(AsioLoop& loop, const Address& address, HttpHandler handler);

}  // namespace lockstep
