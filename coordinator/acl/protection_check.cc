#include "coordinator/acl/protection_check.h"

#include <algorithm>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>

#include "common/base/error.h"
#include "common/routing/names.h"
#include "common/storage/paths.h"
#include "common/storage/protect_command.h"

namespace lockstep {
namespace {

using IpAddress = boost::asio::ip::address;

constexpr std::string_view kUnprotectedTreeMessage =
    R"(refusing to create the first dataset at {0}: the tree is not protected and {1}, so anyone who can reach ZooKeeper could control rollouts.
To protect the tree, run these commands, or only the second if you already have auth files:
  lockstep access create keys
  {2}
Then repeat this command with --zk-auth-file keys/operator.json, and restart any running coordinator with that file and any agent with keys/agent.json.
To leave the tree open, as for a fleet that runs without passwords on a trusted network, repeat this command with --insecure.)";

// Returns all addresses of `host`, or none if the lookup fails.
std::vector<IpAddress> ResolveAllAddresses(const std::string& host) {
  boost::asio::io_context context;
  boost::asio::ip::tcp::resolver resolver(context);
  boost::system::error_code ignored;
  std::vector<IpAddress> addresses;
  for (const auto& entry : resolver.resolve(host, "0", ignored))
    addresses.push_back(entry.endpoint().address());
  return addresses;
}

bool IsLoopbackAddress(const IpAddress& address) {
  if (address.is_v4() || !address.to_v6().is_v4_mapped()) return address.is_loopback();
  return make_address_v4(boost::asio::ip::v4_mapped, address.to_v6()).is_loopback();
}

// Returns why a dataset must not be created without --insecure, or nullopt if it may be. Pure, if
// `resolve_host` is. Calls that only when the result depends on it, since a lookup can be slow.
std::optional<std::string> FindProtectionRefusalReason(
    const zk::SessionOptions& options, bool has_datasets,
    const std::function<std::vector<IpAddress>(const std::string&)>& resolve_host) {
  // With a login, new znodes get ACLs, and LoginCheck rejects a tree that is already open.
  if (options.login || has_datasets) return std::nullopt;
  for (const std::string& server : zk::ParseEnsemble(options.address).servers) {
    const std::string host = ParseAddress(server).host;
    const std::vector<IpAddress> addresses = resolve_host(host);
    if (addresses.empty()) return host + " does not resolve to a loopback address";
    if (!std::ranges::all_of(addresses, IsLoopbackAddress))
      return host + " is not a loopback address";
  }
  return std::nullopt;
}

}  // namespace

void RequireProtectionForFirstDataset(BlockingClient& client) {
  client.Subscribe(paths::kSpecs, 1);
  const bool has_datasets =
      !client.Synchronize().znodes().GetChildren(std::string(paths::kSpecs)).empty();
  const zk::SessionOptions& options = client.session().options();
  if (const auto reason = FindProtectionRefusalReason(options, has_datasets, ResolveAllAddresses)) {
    ThrowInvalidInput(kUnprotectedTreeMessage, options.address, *reason,
                      FormatProtectCommand(options, "keys/operator.json"));
  }
}

}  // namespace lockstep
