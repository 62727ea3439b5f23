#include <algorithm>
#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/udp.hpp>
#include <vector>

#include "agent/network/datagram_transport.h"
#include "common/runtime/log.h"
#include "common/runtime/resolve.h"

namespace lockstep {
namespace {

namespace asio = boost::asio;
using asio::ip::udp;
using boost::system::error_code;

constexpr int kSendAttemptCount = 4;
constexpr int kMaxDatagramsPerWakeup = 4096;
// The default buffer holds under 300 datagrams, and all callers send at once. The kernel may grant
// less than this.
constexpr int kReceiveBufferBytes = 4 << 20;
constexpr std::string_view kConfirmation = "ok";

class SendOperation {
 public:
  SendOperation(AsioLoop& loop, const Address& destination, std::string message, Duration timeout,
                std::function<void(bool)> done)
      : loop_(loop),
        interval_(timeout / kSendAttemptCount),
        socket_(loop.context()),
        message_(std::move(message)),
        done_(std::move(done)) {
    error_code error;
    const udp::endpoint endpoint(asio::ip::make_address(destination.host, error), destination.port);
    if (!error) socket_.connect(endpoint, error);
    if (!error) socket_.non_blocking(true, error);
    if (error) socket_.close(error);
    // A closed socket or port completes this receive with an error, which fails the send.
    socket_.async_receive(
        asio::buffer(reply_), lifetime_.Guard([this](error_code receive_error, size_t size) {
          Finish(!receive_error && std::string_view(reply_.data(), size) == kConfirmation);
        }));
    SendAttempt(1);
  }

 private:
  void SendAttempt(int attempt) {
    if (attempt > kSendAttemptCount) return Finish(false);
    error_code ignored;
    socket_.send(asio::buffer(message_), 0, ignored);
    timer_ = loop_.RunAfter(interval_, [this, attempt] { SendAttempt(attempt + 1); });
  }

  void Finish(bool confirmed) {
    timer_ = nullptr;
    lifetime_.Reset();
    socket_ = udp::socket(loop_.context());
    std::exchange(done_, nullptr)(confirmed);
  }

  AsioLoop& loop_;
  const Duration interval_;
  std::array<char, 8> reply_{};
  udp::socket socket_;
  const std::string message_;
  std::function<void(bool)> done_;
  Subscription timer_;
  Lifetime lifetime_;
};

class UdpTransport final : public DatagramTransport {
 public:
  UdpTransport(AsioLoop& loop, const std::optional<Address>& listen_address)
      : loop_(loop), socket_(loop.context()) {
    if (!listen_address) return;
    try {
      const auto ip = asio::ip::make_address(ResolveHost(listen_address->host).value_or(""));
      socket_ = udp::socket(loop.context(), udp::endpoint(ip, listen_address->port));
      socket_.non_blocking(true);
      socket_.set_option(udp::socket::receive_buffer_size(kReceiveBufferBytes));
      address_ = FormatAddress({ip.to_string(), socket_.local_endpoint().port()});
      WaitForDatagrams();
    } catch (const boost::system::system_error& error) {
      log::Info("cannot listen for UDP on {} ({}); callers will acknowledge through ZooKeeper",
                listen_address->host, error.code().message());
    }
  }

  [[nodiscard]] std::string address() const override { return address_; }

  Subscription Listen(std::function<bool(std::string_view)> listener) override {
    auto shared_listener = std::make_shared<const Listener>(std::move(listener));
    listeners_.push_back(shared_listener);
    return shared_listener;
  }

  Subscription Send(const std::string& address, std::string message, Duration timeout,
                    std::function<void(bool)> done) override {
    return std::make_shared<SendOperation>(loop_, ParseAddress(address), std::move(message),
                                           timeout, std::move(done));
  }

 private:
  using Listener = std::function<bool(std::string_view)>;

  // Reads in batches: datagrams arrive in bursts, and one per loop iteration would delay the last.
  void WaitForDatagrams() {
    socket_.async_wait(udp::socket::wait_read, lifetime_.Guard([this](error_code /*error*/) {
      int count = 0;
      while (count++ < kMaxDatagramsPerWakeup && ReceiveDatagram()) continue;
      WaitForDatagrams();
    }));
  }

  bool ReceiveDatagram() {
    error_code error;
    udp::endpoint sender;
    const size_t size = socket_.receive_from(asio::buffer(buffer_), sender, 0, error);
    if (error) return false;
    const bool is_accepted = std::ranges::any_of(listeners_, [&](const auto& subscriber) {
      const auto listener = subscriber.lock();
      return listener && (*listener)({buffer_.data(), size});
    });
    if (is_accepted) socket_.send_to(asio::buffer(kConfirmation), sender, 0, error);
    return true;
  }

  AsioLoop& loop_;
  std::array<char, 1024> buffer_{};
  udp::socket socket_;
  std::string address_;
  std::vector<std::weak_ptr<const Listener>> listeners_;
  Lifetime lifetime_;
};

}  // namespace

std::unique_ptr<DatagramTransport> MakeUdpTransport(AsioLoop& loop,
                                                    const std::optional<Address>& listen_address) {
  return std::make_unique<UdpTransport>(loop, listen_address);
}

}  // namespace lockstep
