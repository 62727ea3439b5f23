#include "common/runtime/resolve.h"

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>

namespace lockstep {

namespace asio = boost::asio;

bool IsIpAddress(const std::string& host) {
  boost::system::error_code error;
  asio::ip::make_address(host, error);
  return !error;
}

std::optional<std::string> ResolveHost(const std::string& host) try {
  if (IsIpAddress(host)) return host;
  asio::io_context context;
  boost::system::error_code ignored;
  std::optional<std::string> first_address;
  for (const auto& entry : asio::ip::tcp::resolver(context).resolve(
           host, "", asio::ip::tcp::resolver::numeric_service, ignored)) {
    const asio::ip::address ip = entry.endpoint().address();
    if (ip.is_v4()) return ip.to_string();
    if (!first_address) first_address = ip.to_string();
  }
  return first_address;
} catch (const boost::system::system_error&) {
  // Asio throws if it cannot create its descriptors or threads.
  return std::nullopt;
}

}  // namespace lockstep
