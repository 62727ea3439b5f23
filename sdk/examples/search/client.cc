#include "sdk/examples/search/client.h"

#include <fmt/core.h>
#include <httplib.h>

#include "common/routing/names.h"

namespace search {

Reply SendQuery(lockstep::Call call, const std::string& query) {
  constexpr auto kTimeout = std::chrono::seconds(10);
  std::string last_attempt = "there are no routes";
  while (const lockstep::Route* route = call.Next()) {
    const lockstep::Address address = lockstep::ParseAddress(route->address);
    httplib::Client client(address.host, address.port);
    client.set_connection_timeout(kTimeout);
    client.set_read_timeout(kTimeout);
    httplib::Headers headers;
    if (!call.stamp().empty()) headers.emplace(lockstep::kVersionHeader, call.stamp());

    const httplib::Result result = client.Get("/search", {{"q", query}}, headers);
    if (!result) {
      // The node may have seen the request. Sending it again is safe only because it is a read.
      last_attempt = fmt::format("{} failed: {}", route->node, httplib::to_string(result.error()));
      continue;
    }
    const std::string stamp = result->get_header_value(lockstep::kVersionHeader);
    if (result->status != lockstep::kRefusalStatus) return {result->status, result->body, stamp};
    last_attempt = fmt::format("{} refused \"{}\"", route->node, call.stamp());
    call.Refused(stamp);
  }
  return {503, "no node took the request; " + last_attempt};
}

}  // namespace search
