#include "agent/haproxy/abandoned_requests.h"

#include <arpa/inet.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <netinet/tcp.h>

#include <array>
#include <fstream>
#include <optional>
#include <span>
#include <sstream>

#include "common/base/text.h"

namespace lockstep {
namespace {

// Endpoints are in the table's notation: "0100007F:1F90" is 127.0.0.1:8080. Returns the client
// endpoints that are still open, or nullopt if `socket_table` lacks one of the listeners.
std::optional<std::set<std::string>> FindOpenClients(const std::string& socket_table,
                                                     const std::set<int>& frontend_ports) {
  std::set<int> listening_ports;
  std::set<std::string> open_clients;
  // Both hold pairs of a client endpoint and a frontend endpoint.
  std::set<std::pair<std::string, std::string>> close_wait_connections;
  std::set<std::pair<std::string, std::string>> closed_client_sockets;
  for (const std::string& line : Split(socket_table, '\n')) {
    std::istringstream stream(line);
    std::array<std::string, 10> cells;
    for (std::string& cell : cells) stream >> cell;
    const auto& [row_number, local, remote, state_hex, _, _, _, _, _, inode] = cells;
    if (!stream || !row_number.ends_with(':')) continue;
    const int state = std::stoi(state_hex, nullptr, 16);
    const int port = std::stoi(local.substr(local.find(':') + 1), nullptr, 16);
    if (inode == "0") closed_client_sockets.emplace(local, remote);
    if (!frontend_ports.contains(port)) continue;
    if (state == TCP_LISTEN) listening_ports.insert(port);
    if (state == TCP_CLOSE_WAIT) close_wait_connections.emplace(remote, local);
    if (state != TCP_CLOSE_WAIT) open_clients.insert(remote);
  }
  for (const auto& connection : close_wait_connections) {
    if (!closed_client_sockets.contains(connection)) open_clients.insert(connection.first);
  }
  return listening_ports == frontend_ports ? std::optional(std::move(open_clients)) : std::nullopt;
}

// Converts "IP:PORT" to the table's notation. Returns nullopt for a Unix socket.
std::optional<std::string> EncodeEndpoint(const std::string& source) {
  const size_t colon = source.rfind(':');
  const std::string host = source.substr(0, colon);
  const bool is_ipv6 = host.contains(':');
  std::array<uint32_t, 4> words{};
  if (::inet_pton(is_ipv6 ? AF_INET6 : AF_INET, host.c_str(), words.data()) != 1)
    return std::nullopt;
  return fmt::format("{:08X}:{:04X}", fmt::join(std::span(words).first(is_ipv6 ? 4 : 1), ""),
                     std::stoi(source.substr(colon + 1)));
}

std::string GetSessionField(const std::string& line, const std::string& name) {
  const size_t key = line.find(" " + name + "=");
  if (key == std::string::npos) return "";
  const size_t begin = key + name.size() + 2;
  return line.substr(begin, line.find(' ', begin) - begin);
}

}  // namespace

std::string ReadSocketTable() {
  std::ostringstream table;
  // tcp6 is last, because it is missing on a host without IPv6, which fails the stream.
  for (const char* path : {"/proc/net/tcp", "/proc/net/tcp6"}) table << std::ifstream(path).rdbuf();
  return table.str();
}

std::set<ServerId> FindAbandonedServers(const std::string& sessions,
                                        const std::string& socket_table,
                                        const std::set<int>& frontend_ports) {
  const auto open_clients = FindOpenClients(socket_table, frontend_ports);
  // A client with no row in `socket_table` counts as reset. If a listener has no row either, the
  // table is incomplete, so no request counts as abandoned.
  if (!open_clients) return {};
  std::set<ServerId> abandoned;
  std::set<ServerId> in_use;
  for (const std::string& line : Split(sessions, '\n')) {
    const ServerId server{GetSessionField(line, "be"), GetSessionField(line, "srv")};
    const auto client = EncodeEndpoint(GetSessionField(line, "src"));
    (client && !open_clients->contains(*client) ? abandoned : in_use).insert(server);
  }
  std::erase_if(abandoned, [&](const ServerId& server) { return in_use.contains(server); });
  return abandoned;
}

}  // namespace lockstep
