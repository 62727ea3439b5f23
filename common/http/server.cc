#include "common/http/server.h"

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#include <charconv>
#include <list>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/runtime/resolve.h"

namespace lockstep {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;

// At this limit the oldest connection is closed, so that idle ones cannot block a load balancer.
constexpr size_t kMaxConnections = 256;
constexpr Duration kConnectionTimeout = std::chrono::seconds(30);
// Browsers send every cookie of localhost, whichever port set it.
constexpr uint32_t kMaxHeaderBytes = 64 << 10;

// Pages may load only same-origin resources, and their scripts cannot convert strings to markup.
constexpr const char* kContentSecurityPolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'";

// One connection, which carries one request and its response.
struct HttpConnection {
  explicit HttpConnection(tcp::socket accepted) : socket(std::move(accepted)) {
    parser.header_limit(kMaxHeaderBytes);
  }

  void Close() {
    error_code ignored;
    socket.close(ignored);
  }

  tcp::socket socket;
  boost::beast::flat_buffer buffer;
  http::request_parser<http::empty_body> parser;
  http::response<http::string_body> response;
  Subscription deadline_timer;
};

void SendResponse(const std::shared_ptr<HttpConnection>& connection, HttpResponse content) {
  auto& response = connection->response;
  response.result(content.status);
  response.set(http::field::content_type, content.content_type);
  response.set(http::field::cache_control, "no-store");
  response.set("Content-Security-Policy", kContentSecurityPolicy);
  response.set("Cross-Origin-Resource-Policy", "same-origin");
  response.set("X-Content-Type-Options", "nosniff");
  if (content.status == 405) response.set(http::field::allow, "GET, HEAD");
  response.keep_alive(false);
  response.content_length(content.body.size());
  if (connection->parser.get().method() != http::verb::head)
    response.body() = std::move(content.body);
  http::async_write(connection->socket, response,
                    [connection](error_code /*error*/, size_t /*size*/) {});
}

// Decodes '+' and %XX. A '%' that does not start a valid escape is kept.
std::string DecodeQueryComponent(std::string_view text) {
  std::string decoded;
  for (size_t i = 0; i < text.size(); ++i) {
    const char* const digits = text.data() + i + 1;
    unsigned char byte = 0;
    const bool is_escape = text[i] == '%' && i + 2 < text.size() &&
                           std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2;
    decoded += is_escape ? static_cast<char>(byte) : text[i] == '+' ? ' ' : text[i];
    if (is_escape) i += 2;
  }
  return decoded;
}

// `target` is a path, with or without a query.
HttpRequest ParseRequest(std::string_view method, std::string_view target) {
  const size_t query_start = target.find('?');
  HttpRequest request{std::string(method), std::string(target.substr(0, query_start))};
  if (query_start == std::string_view::npos) return request;
  for (const std::string& pair : Split(target.substr(query_start + 1), '&')) {
    const size_t equals = pair.find('=');
    if (equals == std::string::npos) continue;
    request.query.emplace(DecodeQueryComponent(pair.substr(0, equals)),
                          DecodeQueryComponent(pair.substr(equals + 1)));
  }
  return request;
}

// Strips the port, which a tunnel may have changed, and the brackets of an IPv6 address.
std::string_view ParseHostHeader(std::string_view header) {
  return header.starts_with('[') ? header.substr(1, header.find(']') - 1)
                                 : header.substr(0, header.find(':'));
}

class Server {
 public:
  Server(AsioLoop& loop, std::string host_name, const tcp::endpoint& endpoint, HttpHandler handler)
      : loop_(loop),
        host_name_(std::move(host_name)),
        on_loopback_(endpoint.address().is_loopback()),
        acceptor_(loop.context(), endpoint),
        handler_(std::move(handler)) {
    Accept();
  }

 private:
  void Accept() {
    acceptor_.async_accept(lifetime_.Guard([this](error_code error, tcp::socket socket) {
      // Back off, because an error such as EMFILE would recur immediately.
      if (error) {
        accept_retry_timer_ = loop_.RunAfter(Duration(100), [this] { Accept(); });
        return;
      }
      ReadRequest(std::make_shared<HttpConnection>(std::move(socket)));
      Accept();
    }));
  }

  void ReadRequest(const std::shared_ptr<HttpConnection>& connection) {
    connections_.remove_if([](const auto& other) { return other.expired(); });
    if (connections_.size() == kMaxConnections) {
      connections_.front().lock()->Close();
      connections_.pop_front();
    }
    connections_.push_back(connection);
    connection->deadline_timer =
        loop_.RunAfter(kConnectionTimeout, [target = connection.get()] { target->Close(); });
    http::async_read(connection->socket, connection->buffer, connection->parser,
                     lifetime_.Guard([this, connection](error_code read_error, size_t /*size*/) {
                       if (!read_error) HandleRequest(connection);
                     }));
  }

  void HandleRequest(const std::shared_ptr<HttpConnection>& connection) {
    const auto& message = connection->parser.get();
    HttpRequest request = ParseRequest(message.method_string(), message.target());
    request.has_foreign_host =
        on_loopback_ && !IsLocalHost(ParseHostHeader(message[http::field::host]));
    try {
      handler_(request, [connection](HttpResponse response) {
        SendResponse(connection, std::move(response));
      });
    } catch (const std::exception& error) {
      SendResponse(connection, {500, std::string(error.what()) + "\n"});
    }
  }

  // Guards against DNS rebinding: a web site can resolve its own name to loopback, so that a
  // visitor's browser reads this port. Browsers always send that name in the Host header.
  [[nodiscard]] bool IsLocalHost(std::string_view host) const {
    error_code parse_error;
    const asio::ip::address ip = asio::ip::make_address(std::string(host), parse_error);
    if (!parse_error) return ip.is_loopback();
    return host.empty() || boost::beast::iequals(host, "localhost") ||
           boost::beast::iequals(host, host_name_);
  }

  AsioLoop& loop_;
  const std::string host_name_;
  const bool on_loopback_;
  tcp::acceptor acceptor_;
  const HttpHandler handler_;
  std::list<std::weak_ptr<HttpConnection>> connections_;
  Subscription accept_retry_timer_;
  Lifetime lifetime_;
};

}  // namespace

std::string HttpRequest::GetParameter(const std::string& name) const {
  const auto found = query.find(name);
  return found == query.end() ? "" : found->second;
}

std::optional<HttpResponse> ValidateRequest(const HttpRequest& request) {
  if (request.has_foreign_host) {
    return HttpResponse{403,
                        "this port is on loopback, so the Host header must be localhost or a "
                        "loopback address\n"};
  }
  if (request.method != "GET" && request.method != "HEAD") {
    return HttpResponse{405, "this port is read-only\n"};
  }
  return std::nullopt;
}

Subscription ServeHttp(AsioLoop& loop, const Address& address, HttpHandler handler) {
  try {
    const auto ip = asio::ip::make_address(ResolveHost(address.host).value_or(""));
    return std::make_shared<Server>(loop, address.host, tcp::endpoint(ip, address.port),
                                    std::move(handler));
  } catch (const boost::system::system_error& error) {
    ThrowInvalidInput("cannot listen on {}: {}", FormatAddress(address), error.code().message());
  }
}

}  // namespace lockstep
