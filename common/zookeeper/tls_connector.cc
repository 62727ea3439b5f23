#include "common/zookeeper/tls_connector.h"

#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <span>
#include <system_error>
#include <thread>

#include "common/routing/names.h"
#include "common/runtime/resolve.h"
#include "common/tls/client_context.h"

namespace lockstep::zk {
namespace {

struct RelayBuffer {
  std::array<char, SSL3_RT_MAX_PLAIN_LENGTH> bytes{};
  std::span<char> unsent;  // Points into `bytes`, which is refilled only when this is empty.
};

// OpenSSL writes without MSG_NOSIGNAL.
void BlockSigpipeInThread() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGPIPE);
  ::pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

// Returns false on failure. SNI permits neither an IP address nor a trailing dot.
bool SetExpectedHost(SSL* ssl, std::string host) {
  if (IsIpAddress(host))
    return X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(ssl), host.c_str()) == 1;
  if (host.ends_with('.')) host.pop_back();
  SSL_set_hostflags(ssl, X509_CHECK_FLAG_NO_PARTIAL_WILDCARDS);
  return !host.empty() && SSL_set1_host(ssl, host.c_str()) == 1 &&
         SSL_set_tlsext_host_name(ssl, host.c_str()) == 1;
}

std::string DescribeVerifyError(int64_t error, const std::string& host, const std::string& ca) {
  switch (error) {
    case X509_V_ERR_HOSTNAME_MISMATCH:
    case X509_V_ERR_IP_ADDRESS_MISMATCH:
      return fmt::format("its certificate is not valid for the host {}", host);
    case X509_V_ERR_UNABLE_TO_GET_ISSUER_CERT_LOCALLY:
    case X509_V_ERR_DEPTH_ZERO_SELF_SIGNED_CERT:
    case X509_V_ERR_SELF_SIGNED_CERT_IN_CHAIN:
    case X509_V_ERR_CERT_SIGNATURE_FAILURE:
      return fmt::format("its certificate was not issued by an authority in {}", ca);
    default:
      return fmt::format("its certificate chain is invalid: {}",
                         X509_verify_cert_error_string(error));
  }
}

}  // namespace

// One connection. "Client" is the ZooKeeper client or the probe at the other end of the pair.
// Only the constructor and the destructor run outside the relay thread.
class TlsConnector::Relay {
 public:
  Relay(TlsConnector& connector, std::string server, Fd server_socket, Fd client_socket)
      : connector_(connector),
        server_(std::move(server)),
        host_(ParseAddress(server_).host),
        client_socket_(std::move(client_socket)),
        server_socket_(std::move(server_socket)),
        thread_([this] { Run(); }) {}
  ~Relay() { ::shutdown(client_socket_.get(), SHUT_RDWR); }
  Relay(const Relay&) = delete;
  Relay& operator=(const Relay&) = delete;

 private:
  void Run() {
    BlockSigpipeInThread();
    if (AwaitTcpConnection() && CreateSsl() && CompleteHandshake()) CopyUntilClosed();
    ssl_.reset();
    server_socket_ = Fd();
    ::shutdown(client_socket_.get(), SHUT_RDWR);
  }

  // Each of the following functions that returns a bool returns false if the connection has ended.

  bool AwaitTcpConnection() {
    server_events_ = POLLOUT;
    if (!AwaitEvents() || is_client_closed_) return false;
    int error = 0;
    socklen_t size = sizeof error;
    ::getsockopt(server_socket_.get(), SOL_SOCKET, SO_ERROR, &error, &size);
    if (error != 0) connector_.SetFailure(server_, "");
    return error == 0;
  }

  bool CreateSsl() {
    ssl_.reset(SSL_new(connector_.context_->LoadCurrent().get()));
    if (!ssl_ || SSL_set_fd(ssl_.get(), server_socket_.get()) != 1 ||
        !SetExpectedHost(ssl_.get(), host_)) {
      connector_.SetFailure(server_, tls::TakeOpenSslError());
      return false;
    }
    const auto on_certificate_request = [](SSL* /*ssl*/, void* relay) {
      static_cast<Relay*>(relay)->is_certificate_requested_ = true;
      return 1;
    };
    SSL_set_cert_cb(ssl_.get(), on_certificate_request, this);
    return true;
  }

  bool CompleteHandshake() {
    for (;;) {
      ERR_clear_error();
      const int result = SSL_connect(ssl_.get());
      if (result == 1) return true;
      if (!HandleSslError(result) || !AwaitEvents()) return false;
    }
  }

  void CopyUntilClosed() {
    while (CopyToClient() && CopyToServer()) {
      // OpenSSL may have buffered input that poll() cannot report, so wait only after an idle pass.
      if (!std::exchange(has_progress_, false) && !AwaitEvents()) return;
      server_events_ = client_events_ = 0;
    }
  }

  bool CopyToClient() {
    auto& [bytes, unsent] = responses_;
    if (unsent.empty()) {
      const int size = SSL_read(ssl_.get(), bytes.data(), static_cast<int>(bytes.size()));
      if (size <= 0) return HandleSslError(size);
      if (!std::exchange(has_response_, true)) connector_.SetFailure(server_, "");
      unsent = std::span(bytes).first(size);
    }
    const ssize_t size = ::send(client_socket_.get(), unsent.data(), unsent.size(), MSG_NOSIGNAL);
    if (size < 0 && errno == EAGAIN) {
      client_events_ |= POLLOUT;
      return true;
    }
    // A closed client's responses are discarded, but its last requests must still be sent.
    unsent = unsent.subspan(size < 0 ? unsent.size() : static_cast<size_t>(size));
    has_progress_ = true;
    return true;
  }

  bool CopyToServer() {
    auto& [bytes, unsent] = requests_;
    if (unsent.empty()) {
      const ssize_t size = ::recv(client_socket_.get(), bytes.data(), bytes.size(), 0);
      if (size < 0 && errno == EAGAIN) {
        client_events_ |= POLLIN;
        return true;
      }
      if (size <= 0) {
        SSL_shutdown(ssl_.get());
        return false;
      }
      unsent = std::span(bytes).first(size);
    }
    const int size = SSL_write(ssl_.get(), unsent.data(), static_cast<int>(unsent.size()));
    if (size <= 0) return HandleSslError(size);
    unsent = unsent.subspan(size);
    has_progress_ = true;
    return true;
  }

  // `result` is from an OpenSSL call that did not succeed.
  bool HandleSslError(int result) {
    const int error = SSL_get_error(ssl_.get(), result);
    if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) {
      server_events_ |= error == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT;
      return true;
    }
    // In TLS 1.3, a server rejects a client certificate after SSL_connect has succeeded.
    if (!has_response_) connector_.SetFailure(server_, DescribeHandshakeError(error));
    return false;
  }

  // Waits for `server_events_` or `client_events_`, and resets them. After the client has closed,
  // allows one more pass, which sends its last requests.
  bool AwaitEvents() {
    if (is_client_closed_) return false;
    // poll() reports a socket's error even without requested events, which would be a busy loop.
    const int server_fd = server_events_ != 0 ? server_socket_.get() : -1;
    std::array requests{
        pollfd{client_socket_.get(), static_cast<int16_t>(std::exchange(client_events_, 0))},
        pollfd{server_fd, static_cast<int16_t>(std::exchange(server_events_, 0))}};
    while (::poll(requests.data(), requests.size(), -1) < 0) {
      if (errno != EINTR) return false;
    }
    is_client_closed_ = (requests.front().revents & (POLLHUP | POLLERR)) != 0;
    return true;
  }

  // `error` is from SSL_get_error.
  [[nodiscard]] std::string DescribeHandshakeError(int error) const {
    const tls::PemPaths& paths = connector_.context_->paths();
    if (const int64_t result = SSL_get_verify_result(ssl_.get()); result != X509_V_OK)
      return DescribeVerifyError(result, host_, paths.ca);
    const bool is_closed = error != SSL_ERROR_SSL ||
                           ERR_GET_REASON(ERR_peek_error()) == SSL_R_UNEXPECTED_EOF_WHILE_READING;
    const std::string reason =
        is_closed ? "the server closed the connection" : tls::TakeOpenSslError();
    // A server that is not serving, or is stopping, also closes an established connection.
    if (is_closed && SSL_is_init_finished(ssl_.get()) == 1 && !is_certificate_requested_) return "";
    if (!is_certificate_requested_) {
      return reason +
             "; check that the port is its secureClientPort, and that maxClientCnxns is not "
             "exceeded";
    }
    if (!paths.identity)
      return reason + "; it requests a client certificate, so set --zk-tls-cert and --zk-tls-key";
    return fmt::format("{}; check that it trusts the client certificate in {}", reason,
                       paths.identity->certificate);
  }

  TlsConnector& connector_;
  const std::string server_;
  const std::string host_;
  const Fd client_socket_;
  Fd server_socket_;
  std::unique_ptr<SSL, decltype(&SSL_free)> ssl_{nullptr, SSL_free};
  RelayBuffer requests_;
  RelayBuffer responses_;
  int client_events_ = 0;
  int server_events_ = 0;
  bool has_progress_ = false;
  bool has_response_ = false;
  bool is_certificate_requested_ = false;
  bool is_client_closed_ = false;
  std::jthread thread_;  // Last, so that it runs only while the other members exist.
};

ServerSocket TlsConnector::StartRelay(Fd tcp_socket, const std::string& server) try {
  std::array<int, 2> pair{};
  if (::socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0, pair.data()) != 0)
    throw std::system_error(errno, std::generic_category());
  ServerSocket socket{.fd = Fd(pair[0])};
  socket.relay = std::make_shared<Relay>(*this, server, std::move(tcp_socket), Fd(pair[1]));
  return socket;
} catch (const std::system_error& error) {
  SetFailure(server, fmt::format("cannot create a socket pair and a thread: {}", error.what()));
  return {};
}

std::vector<std::string> TlsConnector::ListFailures() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> messages;
  for (const auto& [server, cause] : failure_causes_) {
    if (!cause.empty())
      messages.push_back(fmt::format("the TLS handshake with {} failed: {}", server, cause));
  }
  return messages;
}

void TlsConnector::SetFailure(const std::string& server, const std::string& cause) {
  const std::scoped_lock lock(mutex_);
  failure_causes_[server] = cause;
}

}  // namespace lockstep::zk
