#include "agent/peers/peer_client.h"

#include <curl/curl.h>

#include <algorithm>
#include <cctype>
#include <charconv>

#include "common/artifact/parallel_work.h"
#include "common/routing/names.h"

namespace lockstep {
namespace {

constexpr long kPeerConnectTimeoutMs = 3000;  // Linux resends a dropped SYN after a second.
constexpr long kStatusTimeoutMs = 3000;
constexpr int kMaxPollMs = 1000;
constexpr uint64_t kMaxStatusBytes = 20;

// Any agent can write an endpoint, so it must not be able to add a path or a header to a request.
bool IsWellFormed(const PeerEndpoint& peer) {
  return std::ranges::all_of(peer.token, [](unsigned char c) { return std::isalnum(c); }) &&
         TryRun({}, [&] { ParseAddress(peer.address); });
}

// The state of one request, for libcurl's callback.
struct PeerTransfer {
  CURL* const curl;
  const Sink& sink;
  uint64_t allowed_bytes;
  bool is_oversized = false;
  std::exception_ptr sink_error;

  [[nodiscard]] long GetStatus() const {
    long status = 0;
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
  }

  static size_t OnBytes(char* bytes, size_t /*one*/, size_t count, void* self) {
    auto& transfer = *static_cast<PeerTransfer*>(self);
    transfer.is_oversized = count > transfer.allowed_bytes;
    if (transfer.is_oversized || transfer.GetStatus() != 200) return 0;
    transfer.allowed_bytes -= count;
    try {
      transfer.sink({bytes, count});
      return count;
    } catch (...) {
      transfer.sink_error = std::current_exception();
      return 0;
    }
  }
};

// Unlike curl_easy_perform(), returns as soon as a stop is requested.
CURLcode PerformUntilStopped(CURLM* multi, CURL* curl, const std::stop_token& stop) {
  const std::stop_callback wake_up(stop, [multi] { curl_multi_wakeup(multi); });
  curl_multi_add_handle(multi, curl);
  int count = 0;
  while (!stop.stop_requested() && curl_multi_perform(multi, &count) == CURLM_OK && count > 0)
    curl_multi_poll(multi, nullptr, 0, kMaxPollMs, nullptr);
  const CURLMsg* const message = curl_multi_info_read(multi, &count);
  const CURLcode code = message ? message->data.result : CURLE_ABORTED_BY_CALLBACK;
  curl_multi_remove_handle(multi, curl);
  return code;
}

}  // namespace

PeerClient::PeerClient()
    : multi_handle_(curl_multi_init(), &curl_multi_cleanup),
      easy_handle_(curl_easy_init(), &curl_easy_cleanup) {
  CURL* const curl = easy_handle_.get();
  curl_easy_setopt(curl, CURLOPT_PROXY, "");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, long{InputFile::kMaxReadBytes});
  curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT_MS, kPeerConnectTimeoutMs);
  curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &PeerTransfer::OnBytes);
}

PeerClient::Result PeerClient::SendRequest(const PeerEndpoint& peer, const PeerQuery& query,
                                           const Sink& sink, const std::stop_token& stop) {
  if (!IsWellFormed(peer)) return Result::kRefused;
  CURL* const curl = easy_handle_.get();
  PeerTransfer transfer{curl, sink, query.bytes};
  curl_easy_setopt(curl, CURLOPT_URL, FormatPeerUrl(peer.address, query).c_str());
  curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, peer.token.c_str());
  curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS,
                   query.resource == PeerResource::kStatus ? kStatusTimeoutMs : 0L);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &transfer);
  const CURLcode code = PerformUntilStopped(multi_handle_.get(), curl, stop);
  if (transfer.sink_error) std::rethrow_exception(transfer.sink_error);
  if (code != CURLE_OK && code != CURLE_WRITE_ERROR) return Result::kConnectionFailed;
  const bool is_short = query.has_range() && transfer.allowed_bytes > 0;
  return transfer.GetStatus() != 200 || transfer.is_oversized || is_short ? Result::kRefused
                                                                          : Result::kComplete;
}

std::optional<uint64_t> PeerClient::GetRemainingBytes(const PeerEndpoint& peer,
                                                      const std::string& part_id,
                                                      const std::stop_token& stop) {
  std::string text;
  uint64_t bytes = 0;
  const Sink append = [&](std::string_view received) { text += received; };
  if (SendRequest(peer, {.part_id = part_id, .bytes = kMaxStatusBytes}, append, stop) !=
          Result::kComplete ||
      std::from_chars(text.data(), text.data() + text.size(), bytes).ec != std::errc())
    return std::nullopt;
  return bytes;
}

}  // namespace lockstep
