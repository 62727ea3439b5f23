#include "agent/peers/peer_server.h"

#include <netinet/ip.h>
#include <openssl/crypto.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/write.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/read.hpp>
#include <thread>

#include "agent/peers/shared_part.h"
#include "common/base/identity.h"
#include "common/runtime/resolve.h"

namespace lockstep {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;

constexpr size_t kMaxPeerConnections = 128;
constexpr uint32_t kMaxPeerRequestBytes = 16 << 10;  // Fits the longest path, percent-encoded.
constexpr size_t kMaxBlockBytes = 128 << 10;
constexpr Duration kFirstRequestTimeout = std::chrono::seconds(5);
constexpr Duration kPeerIdleTimeout = std::chrono::minutes(1);  // Also for one block to be sent.
constexpr Duration kSweepInterval = std::chrono::seconds(1);

// These let the service go first, for the CPU and the disk, and in the host's packet queue.
constexpr int kServerNiceness = 5;
constexpr int kBulkTypeOfService = IPTOS_CLASS_CS1 | IPTOS_THROUGHPUT;

struct PeerResponse {
  std::shared_ptr<SharedPart> part;
  PeerQuery query;
  ResponseBody body;
  std::optional<std::ranges::iterator_t<ResponseBody>> position;
  std::string_view unsent_bytes;  // Of the current block.
  bool has_started = false;
};

struct PeerConnection {
  explicit PeerConnection(tcp::socket accepted)
      : socket(std::move(accepted)), throttle_timer(socket.get_executor()) {}

  [[nodiscard]] bool HasPeerDisconnected() {
    char byte = 0;
    return ::recv(socket.native_handle(), &byte, 1, MSG_PEEK | MSG_DONTWAIT) >= 0 ||
           errno != EAGAIN;
  }

  tcp::socket socket;
  asio::steady_timer throttle_timer;
  boost::beast::flat_buffer request_buffer{kMaxPeerRequestBytes};
  std::optional<http::request_parser<http::empty_body>> parser;
  std::string header;
  std::vector<char> block_buffer;
  std::optional<PeerResponse> response;
  Instant deadline;
  bool is_authenticated = false;
  bool is_waiting = false;  // For its part to change.
};

using PeerConnectionPtr = std::shared_ptr<PeerConnection>;

std::string FormatResponseHeader(std::string_view status, uint64_t body_bytes) {
  return fmt::format("HTTP/1.1 {}\r\nContent-Length: {}\r\n\r\n", status, body_bytes);
}

}  // namespace

class PeerServer::Listener {
 public:
  Listener(const Address& address, std::shared_ptr<Throttle> throttle) try
      : address_(FormatAddress(address)),
        throttle_(std::move(throttle)),
        acceptor_(context_, {asio::ip::make_address(ResolveHost(address.host).value_or("")),
                             static_cast<uint16_t>(address.port)}) {
    Accept();
    SweepConnections();
    thread_ = std::jthread([this](const std::stop_token& stop) {
      ::setpriority(PRIO_PROCESS, ::gettid(), ::getpriority(PRIO_PROCESS, 0) + kServerNiceness);
      const std::stop_callback on_stop(stop, [this] { context_.stop(); });
      context_.run();
    });
  } catch (const boost::system::system_error& error) {
    ThrowInvalidInput("cannot listen on {}: {}", FormatAddress(address), error.code().message());
  }

  std::shared_ptr<PartCatalog> AddCatalog() {
    const auto catalog = std::make_shared<PartCatalog>(
        PeerEndpoint{address_, GenerateRandomId() + GenerateRandomId()}, [this] {
          if (needs_wakeup_.exchange(false)) asio::post(context_, [this] { ResumeWaiting(); });
        });
    asio::post(context_, [this, catalog] { catalogs_.push_back(catalog); });
    return catalog;
  }

  [[nodiscard]] uint64_t uploaded_bytes() const { return uploaded_bytes_; }

 private:
  static Instant GetNow() { return std::chrono::steady_clock::now(); }

  // After an error such as EMFILE, which would recur immediately, the next sweep resumes accepting.
  void Accept() {
    is_accepting_ = true;
    acceptor_.async_accept([this](error_code error, tcp::socket socket) {
      is_accepting_ = !error;
      if (error) return;
      Accept();
      if (connections_.size() >= kMaxPeerConnections && !CloseIdleConnection()) return;
      socket.set_option(tcp::no_delay(true), error);
      ::setsockopt(socket.native_handle(), IPPROTO_IP, IP_TOS, &kBulkTypeOfService, sizeof(int));
      ::setsockopt(socket.native_handle(), IPPROTO_IPV6, IPV6_TCLASS, &kBulkTypeOfService,
                   sizeof(int));
      ReadRequest(connections_.emplace_back(std::make_shared<PeerConnection>(std::move(socket))));
    });
  }

  // Prefers a connection without a token, so that those cannot displace the peers.
  bool CloseIdleConnection() {
    const PeerConnectionPtr oldest = std::ranges::min(connections_, {}, [](const auto& other) {
      return std::tuple(other->response.has_value(), other->is_authenticated, other->deadline);
    });
    if (oldest->response) return false;
    Close(oldest);
    return true;
  }

  // A pending operation still refers to the response, and ends with an error.
  void Close(const PeerConnectionPtr& connection) {
    error_code ignored;
    connection->socket.close(ignored);
    std::erase(connections_, connection);
  }

  void SweepConnections() {
    for (const PeerConnectionPtr& connection : auto(connections_)) {
      if (connection->is_waiting ? connection->HasPeerDisconnected()
                                 : GetNow() > connection->deadline)
        Close(connection);
    }
    for (const std::shared_ptr<PartCatalog>& catalog : catalogs_) catalog->CloseUnusedArchives();
    if (!is_accepting_) Accept();
    sweep_timer_.expires_after(kSweepInterval);
    sweep_timer_.async_wait([this](error_code /*error*/) { SweepConnections(); });
  }

  void ResumeWaiting() {
    for (const PeerConnectionPtr& connection : auto(connections_)) {
      if (std::exchange(connection->is_waiting, false)) ContinueResponse(connection);
    }
  }

  void ReadRequest(const PeerConnectionPtr& connection) {
    connection->response.reset();
    connection->deadline =
        GetNow() + (connection->is_authenticated ? kPeerIdleTimeout : kFirstRequestTimeout);
    auto& parser = connection->parser.emplace();
    parser.header_limit(kMaxPeerRequestBytes);
    http::async_read(connection->socket, connection->request_buffer, parser,
                     [this, connection, &parser](error_code error, size_t /*size*/) {
                       if (error) return Close(connection);
                       HandleRequest(connection, parser.get());
                     });
  }

  [[nodiscard]] PartCatalog* FindCatalog(std::string_view authorization) const {
    for (const std::shared_ptr<PartCatalog>& catalog : catalogs_) {
      const std::string expected = "Bearer " + catalog->endpoint().token;
      if (authorization.size() == expected.size() &&
          CRYPTO_memcmp(authorization.data(), expected.data(), expected.size()) == 0)
        return catalog.get();
    }
    return nullptr;
  }

  void HandleRequest(const PeerConnectionPtr& connection,
                     const http::request<http::empty_body>& request) {
    PartCatalog* const catalog = FindCatalog(request[http::field::authorization]);
    if (!catalog) return RejectRequest(connection, "403 Forbidden");
    connection->is_authenticated = true;
    const std::optional<PeerQuery> query = ParsePeerTarget(request.target());
    if (!query || request.method() != http::verb::get)
      return RejectRequest(connection, "400 Bad Request");
    const std::shared_ptr<SharedPart> part = catalog->AcquirePart(query->part_id);
    if (!part) return RejectRequest(connection, "404 Not Found");
    if (query->has_range()) connection->block_buffer.resize(kMaxBlockBytes);
    connection->response.emplace(part, *query, part->Read(*query, connection->block_buffer));
    ContinueResponse(connection);
  }

  void RejectRequest(const PeerConnectionPtr& connection, std::string_view status) {
    connection->header = FormatResponseHeader(status, 0);
    asio::async_write(connection->socket, asio::buffer(connection->header),
                      [this, connection](error_code, size_t) { Close(connection); });
  }

  void ContinueResponse(const PeerConnectionPtr& connection) {
    connection->deadline = GetNow() + kPeerIdleTimeout;
    PeerResponse& response = connection->response.value();
    if (response.unsent_bytes.empty()) {
      // Set before the part is read, so that no later change is missed.
      needs_wakeup_ = true;
      try {
        auto& position = response.position ? ++*response.position
                                           : response.position.emplace(response.body.begin());
        if (position == std::default_sentinel) return ReadRequest(connection);
        response.unsent_bytes = *position;
      } catch (const std::exception&) {
        return response.has_started ? Close(connection)
                                    : RejectRequest(connection, "404 Not Found");
      }
      connection->is_waiting = response.unsent_bytes.empty();
      if (connection->is_waiting) return;
    }
    connection->header.clear();
    if (!std::exchange(response.has_started, true)) {
      connection->header =
          FormatResponseHeader("200 OK", response.query.has_range() ? response.query.bytes
                                                                    : response.unsent_bytes.size());
    }
    if (response.query.resource == PeerResource::kStatus) return SendBlock(connection, SIZE_MAX);
    // Under a low limit, short blocks keep the flow steady.
    const size_t bytes = std::min({response.unsent_bytes.size(), kMaxBlockBytes,
                                   throttle_ ? throttle_->rate() / 20 + 1 : SIZE_MAX});
    uploaded_bytes_ += bytes;
    if (!throttle_) return SendBlock(connection, bytes);
    connection->throttle_timer.expires_at(throttle_->Reserve(bytes));
    connection->throttle_timer.async_wait(
        [this, connection, bytes](error_code /*error*/) { SendBlock(connection, bytes); });
  }

  void SendBlock(const PeerConnectionPtr& connection, size_t max_bytes) {
    std::string_view& unsent_bytes = connection->response.value().unsent_bytes;
    const std::string_view block = unsent_bytes.substr(0, max_bytes);
    unsent_bytes.remove_prefix(block.size());
    const std::array<asio::const_buffer, 2> buffers{asio::buffer(connection->header),
                                                    asio::buffer(block.data(), block.size())};
    asio::async_write(connection->socket, buffers, [this, connection](error_code error, size_t) {
      if (error) return Close(connection);
      ContinueResponse(connection);
    });
  }

  const std::string address_;
  const std::shared_ptr<Throttle> throttle_;
  std::atomic<bool> needs_wakeup_ = false;
  std::atomic<uint64_t> uploaded_bytes_ = 0;
  asio::io_context context_{1};
  // Only `thread_` uses these.
  tcp::acceptor acceptor_;
  bool is_accepting_ = false;
  asio::steady_timer sweep_timer_{context_};
  std::vector<std::shared_ptr<PartCatalog>> catalogs_;
  std::vector<PeerConnectionPtr> connections_;
  std::jthread thread_;
};

PeerServer::PeerServer(const Address& address, std::shared_ptr<Throttle> throttle)
    : listener_(std::make_unique<Listener>(address, std::move(throttle))) {}

PeerServer::~PeerServer() = default;

std::shared_ptr<PartCatalog> PeerServer::AddCatalog() { return listener_->AddCatalog(); }

uint64_t PeerServer::GetUploadedBytes() const { return listener_->uploaded_bytes(); }

}  // namespace lockstep
