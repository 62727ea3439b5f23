#include "common/artifact/source_reader.h"

#include <curl/curl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/predicate.hpp>
#include <cctype>
#include <cerrno>
#include <cinttypes>
#include <random>

#include "common/artifact/archive.h"
#include "common/artifact/location.h"
#include "common/base/identity.h"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;
using Headers = std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)>;

constexpr long kReceiveBytes = 256 << 10;
constexpr size_t kMaxErrorBodyBytes = 4096;
constexpr Duration kInitialBackoff(100);
constexpr Duration kMaxBackoff = std::chrono::seconds(30);
constexpr Duration kMaxBackoffWhileMissing = std::chrono::seconds(2);

// Most manifests fit in the first request.
constexpr size_t kInitialManifestReadBytes = size_t{16} << 10;

// Exponential backoff. The jitter keeps the nodes of a fleet from retrying simultaneously.
Duration ComputeBackoff(int failure_count) {
  thread_local std::minstd_rand random(std::random_device{}());
  const Duration max_delay =
      std::min(kInitialBackoff * (1 << std::min(failure_count - 1, 16)), kMaxBackoff);
  return Duration(std::uniform_int_distribution(max_delay.count() / 2, max_delay.count())(random));
}

// Throws unless the file at `location` has the size that `span` expects.
void RequireSize(const std::string& location, const ReadSpan& span, uint64_t actual_size) {
  if (span.file_bytes.value_or(actual_size) == actual_size) return;
  ThrowFailure("{} has {} bytes, but had {} when it was published", location, actual_size,
               *span.file_bytes);
}

void ReadPath(const std::string& path, const ReadSpan& span, const Sink& sink) {
  if (::eaccess(path.c_str(), R_OK) != 0) {
    const int error_number = errno;
    if (error_number == ENOENT || error_number == ENOTDIR)
      ThrowFailure<NotFoundError>("{} is missing", path);
    ThrowFailure<UnauthorizedError>("cannot open {}: {}", path,
                                    std::generic_category().message(error_number));
  }
  const InputFile file(path, /*follow_link=*/true);
  RequireSize(path, span, file.size());
  file.Stream(span.offset, std::min(span.bytes, file.size() - std::min(file.size(), span.offset)),
              sink);
}

bool IsTransientCurlError(CURLcode code) {
  return std::ranges::contains(
      std::array{CURLE_COULDNT_RESOLVE_PROXY, CURLE_COULDNT_RESOLVE_HOST, CURLE_COULDNT_CONNECT,
                 CURLE_OPERATION_TIMEDOUT, CURLE_SSL_CONNECT_ERROR, CURLE_GOT_NOTHING,
                 CURLE_SEND_ERROR, CURLE_RECV_ERROR, CURLE_PARTIAL_FILE},
      code);
}

// A failure that a retry may resolve.
struct TransientError {
  std::string cause;
  Duration retry_after{};
};

// A 4xx status that indicates neither a missing file nor a busy server.
struct RequestRejectedError : Error {
  using Error::Error;
};

// The response has a Content-Encoding that must be decoded. No bytes have reached the sink.
struct DecodingRequired : std::exception {};

// No bytes have reached the sink.
struct S3RequestRejected : std::exception {
  explicit S3RequestRejected(S3Rejection response) : rejection(std::move(response)) {}
  S3Rejection rejection;
};

// Carries a TransientError through S3Client::Send(), which must not count it as a success.
struct S3RequestInterrupted : std::exception {};

// Returns `text` if it is one short word, else "". Other text from a server may echo the access
// key.
std::string SanitizeServerText(const std::string& text) {
  const auto is_plain = [](unsigned char c) { return std::isalnum(c) || c == '-'; };
  return text.size() < 50 && std::ranges::all_of(text, is_plain) ? text : "";
}

// Returns the word inside the first `element` of an S3 XML error response.
std::string FindXmlWord(const std::string& body, std::string_view element) {
  const std::string tag = fmt::format("<{}>", element);
  const size_t index = body.find(tag);
  if (index == std::string::npos) return "";
  const size_t start = index + tag.size();
  return SanitizeServerText(body.substr(start, body.find('<', start) - start));
}

// Returns a CURLINFO value of the last response. `Value` must be the type that libcurl documents.
template <typename Value>
Value GetInfo(CURL* curl, CURLINFO name) {
  Value value{};
  curl_easy_getinfo(curl, name, &value);
  return value;
}

// Returns a header of the last response, or "" if it is absent.
std::string GetHeader(CURL* curl, const char* name) {
  curl_header* header = nullptr;
  return curl_easy_header(curl, name, 0, CURLH_HEADER, -1, &header) == CURLHE_OK ? header->value
                                                                                 : "";
}

CURL* CreateCurlHandle(const SourceAccess& access) {
  CURL* const curl = curl_easy_init();
  curl_easy_setopt(curl, CURLOPT_USERAGENT, "lockstep");
  curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR, "http,https");
  // Each stream has its own connection, so HTTP/2 would only add flow control overhead.
  curl_easy_setopt(curl, CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
  curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
  curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, kReceiveBytes);
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  if (!access.ca_file.empty()) curl_easy_setopt(curl, CURLOPT_CAINFO, access.ca_file.c_str());
  return curl;
}

// Sets the URL and authentication options. Returns the headers, which must outlive the request.
// `s3` is null unless the request is for S3.
Headers ConfigureRequest(CURL* curl, const std::string& url, bool bypass_cache,
                         const S3Settings* s3) {
  const bool is_s3 = s3 != nullptr;
  const bool should_sign = is_s3 && s3->HasCredentials();
  const std::string signature_scope = is_s3 ? "aws:amz:" + s3->GetSigningRegion() + ":s3" : "";
  curl_easy_setopt(curl, CURLOPT_URL, url.c_str());
  // Follow no S3 redirects: the signature and session token are only for the configured endpoint.
  curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, long{!is_s3});
  curl_easy_setopt(curl, CURLOPT_REDIR_PROTOCOLS_STR,
                   url.starts_with("https:") ? "https" : "http,https");
  curl_easy_setopt(curl, CURLOPT_NETRC, long{is_s3 ? CURL_NETRC_IGNORED : CURL_NETRC_OPTIONAL});
  curl_easy_setopt(curl, CURLOPT_AWS_SIGV4, should_sign ? signature_scope.c_str() : nullptr);
  curl_easy_setopt(curl, CURLOPT_HTTPAUTH, should_sign ? CURLAUTH_AWS_SIGV4 : CURLAUTH_BASIC);
  curl_easy_setopt(curl, CURLOPT_USERNAME, should_sign ? s3->access_key_id.c_str() : nullptr);
  curl_easy_setopt(curl, CURLOPT_PASSWORD, should_sign ? s3->secret_access_key.c_str() : nullptr);
  Headers headers(nullptr, &curl_slist_free_all);
  const auto add_header = [&](const std::string& line) {
    headers.reset(curl_slist_append(headers.release(), line.c_str()));
  };
  if (bypass_cache && !is_s3) add_header("Cache-Control: no-cache");
  if (should_sign) add_header("x-amz-content-sha256: " + EncodeHex(Sha256().Finish()));
  if (should_sign && !s3->session_token.empty())
    add_header("x-amz-security-token: " + s3->session_token);
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  return headers;
}

// The state of one request, for libcurl's callbacks.
struct HttpTransfer {
  CURL* const curl;
  const std::string& location;
  ReadSpan span;  // `span.bytes` decreases as data arrives.
  const Sink& sink;
  const SourceAccess& access;
  const std::stop_token& stop;
  const bool should_decode;
  const bool is_whole_file = span.offset == 0 && span.bytes >= span.file_bytes.value_or(UINT64_MAX);

  bool has_parsed_headers = false;
  uint64_t position = 0;  // The file offset of the next byte received.
  std::optional<uint64_t> file_size;
  Instant last_data_time = Clock::now();
  std::string error_body;
  std::exception_ptr callback_error;

  // Returns nullopt on success, and throws for a permanent error.
  std::optional<TransientError> Run() {
    const bool open_ended = span.bytes > UINT64_MAX / 2;
    const std::string range = fmt::format(
        "{}-{}", span.offset, open_ended ? "" : std::to_string(span.offset + span.bytes - 1));
    // No range when decoding, because a range refers to the encoded bytes.
    curl_easy_setopt(curl, CURLOPT_ACCEPT_ENCODING, should_decode ? "" : nullptr);
    curl_easy_setopt(curl, CURLOPT_RANGE, is_whole_file || should_decode ? nullptr : range.c_str());
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &OnBytes);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, this);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, &OnProgress);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, this);
    const CURLcode code = curl_easy_perform(curl);
    if (callback_error) std::rethrow_exception(callback_error);
    ThrowIfStopped(stop);

    if (span.bytes == 0) return std::nullopt;
    if (GetInfo<long>(curl, CURLINFO_HTTP_CONNECTCODE) == 407 || GetStatus() == 407) {
      ThrowFailure(
          "cannot read {}: the proxy needs a password (status 407). Set http_proxy and https_proxy "
          "to http://USER:PASSWORD@PROXY, or add the host to no_proxy",
          location);
    }
    // If a redirect's target never responds, the last status is still that of the redirect.
    const bool has_response = code == CURLE_OK || code == CURLE_WRITE_ERROR;
    if (GetStatus() >= (has_response ? 300 : 400)) return ClassifyStatus();
    if (code == CURLE_ABORTED_BY_CALLBACK) {
      return TransientError{"no data received for " + FormatDuration(access.stall_timeout)};
    }
    // libcurl's detailed messages may contain a proxy's password.
    if (IsTransientCurlError(code)) return TransientError{curl_easy_strerror(code)};
    if (code != CURLE_OK) ThrowFailure("cannot read {}: {}", location, curl_easy_strerror(code));
    if (!has_parsed_headers) ParseHeaders();
    if (position >= file_size.value_or(span.file_bytes.value_or(0))) return std::nullopt;
    // Without a length, a dropped connection looks like the end of the file. So the size counts as
    // final only after an attempt that returns no new bytes.
    if (position <= span.offset) RequireSize(location, span, position);
    return TransientError{"the response was truncated"};
  }

  static size_t OnBytes(char* bytes, size_t /*one*/, size_t count, void* self) {
    auto& transfer = *static_cast<HttpTransfer*>(self);
    try {
      const bool needs_more = transfer.ConsumeBody({bytes, count});
      // Set after the sink returns, so that throttling does not count as a stall.
      transfer.last_data_time = Clock::now();
      return needs_more ? count : 0;
    } catch (...) {
      transfer.callback_error = std::current_exception();
      return 0;
    }
  }

  static int OnProgress(void* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    const auto& transfer = *static_cast<const HttpTransfer*>(self);
    return transfer.stop.stop_requested() ||
           Clock::now() - transfer.last_data_time > transfer.access.stall_timeout;
  }

  [[nodiscard]] long GetStatus() const { return GetInfo<long>(curl, CURLINFO_RESPONSE_CODE); }

  // Passes the requested part of `bytes` to the sink. Returns false to end the transfer.
  bool ConsumeBody(std::string_view bytes) {
    if (!has_parsed_headers && GetStatus() >= 300)
      return (error_body += bytes).size() < kMaxErrorBodyBytes;
    if (!has_parsed_headers) ParseHeaders();
    const uint64_t skip_bytes = span.offset - std::min(position, span.offset);
    position += bytes.size();
    if (position > span.file_bytes.value_or(position)) {
      ThrowFailure("{} has more than the {} bytes that were published", location, *span.file_bytes);
    }
    bytes.remove_prefix(std::min(skip_bytes, bytes.size()));
    const std::string_view requested = bytes.substr(0, span.bytes);
    span.bytes -= requested.size();
    if (!requested.empty()) sink(requested);
    return requested.size() == bytes.size();
  }

  void ParseHeaders() {
    has_parsed_headers = true;
    curl_header* header = nullptr;
    const bool has_content_range =
        curl_easy_header(curl, "Content-Range", 0, CURLH_HEADER, -1, &header) == CURLHE_OK;
    // rclone's S3 server sends a range with status 200.
    const bool is_partial = has_content_range || GetStatus() == 206;
    if (is_partial) {
      uint64_t size = 0;
      const int field_count =
          has_content_range
              ? std::sscanf(header->value, "bytes %" SCNu64 "-%*u/%" SCNu64, &position, &size)
              : 0;
      if (field_count < 1 || position > span.offset)
        ThrowFailure("{} responded with the wrong range", location);
      if (field_count == 2) file_size = size;
    } else {
      const auto length = GetInfo<curl_off_t>(curl, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T);
      if (length >= 0) file_size = length;
    }
    // Objects are also stored with values that name no compression, such as "aws-chunked".
    const std::string encoding = GetHeader(curl, "Content-Encoding");
    if (std::ranges::any_of(std::array{"gzip", "deflate", "br", "zstd"},
                            [&](const char* name) { return boost::icontains(encoding, name); })) {
      if (should_decode) file_size.reset();
      if (!should_decode && !IsEncodedFormPublished()) throw DecodingRequired();
    }
    if (file_size) RequireSize(location, span, *file_size);
    if (!is_partial && !is_whole_file && span.needs_range)
      ThrowFailure<RangeUnsupportedError>("{} does not support range requests", location);
  }

  // A file may have been compressed before it was packed, then uploaded with a Content-Encoding.
  [[nodiscard]] bool IsEncodedFormPublished() const {
    // Servers may report such a file's own compression as its Content-Encoding.
    const bool has_compressed_name =
        HasAnySuffix(location, {".gz", ".gzip", ".tgz", ".br", ".zst", ".zstd", ".tzst"});
    if (!file_size || !span.file_bytes) return has_compressed_name;
    return file_size == span.file_bytes && (has_compressed_name || !span.force_decoding);
  }

  [[nodiscard]] std::string FindBucketRegion() const {
    const std::string region = SanitizeServerText(GetHeader(curl, "x-amz-bucket-region"));
    return region.empty() ? FindXmlWord(error_body, "Region") : region;
  }

  [[nodiscard]] std::optional<TransientError> ClassifyStatus() const {
    const long code = GetStatus();
    const std::string error_code = FindXmlWord(error_body, "Code");
    if (GetScheme(location) == Scheme::kS3 && (code <= 401 || code == 403))
      throw S3RequestRejected({code, error_code, FindBucketRegion()});
    const std::string status_text = FormatHttpStatus(code, error_code);
    if (code == 408 || code == 429 || (code >= 500 && code != 501)) {
      const auto seconds = GetInfo<curl_off_t>(curl, CURLINFO_RETRY_AFTER);
      return TransientError{status_text, std::chrono::seconds(std::min<curl_off_t>(seconds, 3600))};
    }
    if (code == 416 && !span.file_bytes) return std::nullopt;
    // The stored file may be encoded, and so be shorter than its content.
    if (code == 416 && span.needs_range)
      ThrowFailure<RangeUnsupportedError>("{} ends before the range", location);
    if (code == 416)
      ThrowFailure("{} is shorter than the {} bytes that were published", location,
                   *span.file_bytes);
    if (code == 403 || code == 404 || code == 410) {
      ThrowFailure<NotFoundError>("{} is missing{}: {}", location,
                                  code == 403 ? " or forbidden" : "", status_text);
    }
    if (code == 401) {
      ThrowFailure<UnauthorizedError>("cannot read {}: {}; put the user and password in ~/.netrc",
                                      location, status_text);
    }
    ThrowFailure<RequestRejectedError>("cannot read {}: {}", location, status_text);
  }
};

// Returns `send_request(url, nullptr)`, where `url` is `location` or a variant that no cache has
// stored.
auto SendWithCacheBypass(const std::string& location, bool bypass_cache, const auto& send_request) {
  // Many caches ignore Cache-Control in a request, but include the query in their cache key.
  if (bypass_cache) {
    try {
      return send_request(location + "?lockstep=" + GenerateRandomId(), nullptr);
    } catch (const NotFoundError&) {
      // The server may treat the query as part of the file name.
    } catch (const RequestRejectedError&) {
      // The server may reject all queries.
    }
  }
  return send_request(location, nullptr);
}

// Returns `send_request(url, &settings)` for the first request that S3 does not reject.
std::optional<TransientError> SendToS3(const std::string& location, const SourceAccess& access,
                                       const std::stop_token& stop, const auto& send_request) {
  std::optional<TransientError> transient_error;
  const auto send = [&](const std::string& url,
                        const S3Settings& settings) -> std::optional<S3Rejection> {
    try {
      transient_error = send_request(url, &settings);
    } catch (const S3RequestRejected& error) {
      return error.rejection;
    }
    if (transient_error) throw S3RequestInterrupted();
    return std::nullopt;
  };
  try {
    access.s3_client->Send(access.s3, location, stop, send);
    return std::nullopt;
  } catch (const S3RequestInterrupted&) {
    return transient_error;
  }
}

}  // namespace

void SourceReader::Read(const std::string& location, ReadSpan span, const Sink& sink) {
  span.bypass_cache = span.bypass_cache || access_.bypass_cache;
  const Scheme scheme = GetScheme(location);
  if (scheme == Scheme::kCustom)
    ThrowInvalidInput("only a fetch hook can read {}; give the agent --fetch", location);
  const Sink throttled_sink = [&](std::string_view bytes) {
    ThrowIfStopped(context_.stop);
    sink(bytes);
    if (access_.throttle) access_.throttle->Acquire(bytes.size(), context_.stop);
  };
  std::optional<Instant> deadline;
  for (int failure_count = 0;;) {
    try {
      if (scheme == Scheme::kPath) {
        ReadPath(location, span, throttled_sink);
      } else {
        ReadUrl(location, span, throttled_sink);
      }
      if (failure_count > 0) context_.progress.SetLastError("");
      return;
    } catch (const NotFoundError& error) {
      const Instant now = Clock::now();
      if (!deadline) deadline = now + access_.missing_timeout;
      if (now >= *deadline) throw;
      context_.progress.SetLastError(error.what());
      const Duration delay = std::min(ComputeBackoff(++failure_count), kMaxBackoffWhileMissing);
      SleepUntil(std::min<Instant>(now + delay, *deadline), context_.stop);
      span.bypass_cache = true;
    }
  }
}

void SourceReader::ReadUrl(const std::string& location, ReadSpan& span, const Sink& sink) {
  if (!curl_) curl_ = {CreateCurlHandle(access_), &curl_easy_cleanup};
  int failure_count = 0;
  const Sink advancing_sink = [&](std::string_view bytes) {
    if (std::exchange(failure_count, 0) > 0) context_.progress.SetLastError("");
    span.offset += bytes.size();
    span.bytes -= bytes.size();
    sink(bytes);
  };
  const auto send_request = [&](const std::string& url, const S3Settings* s3) {
    const Headers headers = ConfigureRequest(curl_.get(), url, span.bypass_cache, s3);
    const auto run_transfer = [&](bool should_decode) {
      return HttpTransfer{curl_.get(), location,      span,         advancing_sink,
                          access_,     context_.stop, should_decode}
          .Run();
    };
    try {
      return run_transfer(location == encoded_location_);
    } catch (const DecodingRequired&) {
      encoded_location_ = location;
    }
    return run_transfer(true);
  };
  for (;;) {
    const auto transient_error =
        GetScheme(location) == Scheme::kS3
            ? SendToS3(location, access_, context_.stop, send_request)
            : SendWithCacheBypass(location, span.bypass_cache, send_request);
    if (!transient_error || span.bytes == 0) return;
    const std::string text = fmt::format("cannot read {}: {}", location, transient_error->cause);
    if (++failure_count == access_.max_attempts) ThrowFailure("{}", text);
    context_.progress.SetLastError(text);
    const Duration delay =
        std::clamp(transient_error->retry_after, ComputeBackoff(failure_count), kMaxBackoff);
    SleepUntil(Clock::now() + delay, context_.stop);
  }
}

ManifestFile SourceReader::ReadManifestFile(const std::string& location, bool bypass_cache) {
  std::string bytes;
  const Sink append = [&](std::string_view received) { bytes += received; };
  Read(location, {.bytes = kInitialManifestReadBytes, .bypass_cache = bypass_cache}, append);
  const size_t length = WithErrorContext(location, [&] { return GetChunkTableOffset(bytes); });
  if (length > bytes.size() && bytes.size() == kInitialManifestReadBytes) {
    bytes.reserve(length);
    Read(location,
         {.offset = bytes.size(), .bytes = length - bytes.size(), .bypass_cache = bypass_cache},
         append);
  }
  return WithErrorContext(location, [&] { return DecodeManifestFile(std::move(bytes)); });
}

bool SourceReader::WasHtml() const {
  const char* const type = curl_ ? GetInfo<char*>(curl_.get(), CURLINFO_CONTENT_TYPE) : nullptr;
  return type && std::string_view(type).starts_with("text/html");
}

bool SourceReader::WasCached() const {
  return curl_ && std::atoll(GetHeader(curl_.get(), "Age").c_str()) > 0;
}

}  // namespace lockstep
