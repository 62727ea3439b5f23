// Credentials, timeouts and limits for reading data sources. They come from the environment, flags,
// files or a credential_process, never from ZooKeeper or a metadata service.
#pragma once

#include <memory>
#include <mutex>
#include <stop_token>
#include <string>
#include <vector>

#include "common/artifact/s3_client.h"
#include "common/base/units.h"

namespace lockstep {

// Limits the combined transfer rate of all its users. Thread-safe.
class Throttle {
 public:
  explicit Throttle(uint64_t bytes_per_second) : rate_(bytes_per_second) {}

  // Counts `bytes` against the rate, and returns when they may be transferred.
  Instant Reserve(size_t bytes);

  // Blocks until the rate allows `bytes` more bytes. Throws if `stop` is requested while it waits.
  void Acquire(size_t bytes, const std::stop_token& stop);
  [[nodiscard]] uint64_t rate() const { return rate_; }

 private:
  const uint64_t rate_;
  std::mutex mutex_;
  Instant next_available_;
};

struct SourceAccess {
  S3Settings s3;  // Takes precedence over the profile of `s3_client`.
  std::shared_ptr<S3Client> s3_client = std::make_shared<S3Client>();  // Copies share it.
  std::string ca_file;  // If empty, the system's certificate authorities are used.
  Duration stall_timeout = std::chrono::seconds(30);
  int max_attempts = 0;  // Consecutive attempts that return no data. Zero means no limit.
  int stream_count = 8;
  // How long to retry a source file that is missing or forbidden.
  Duration missing_timeout{};
  bool bypass_cache = false;  // Sets ReadSpan::bypass_cache for every read.
  std::shared_ptr<Throttle> throttle;

  // Returns the values that must not appear in logs or znodes. A credential refresh adds to them.
  [[nodiscard]] std::vector<std::string> GetSecrets() const;
};

// Reads the AWS_* variables and SSL_CERT_FILE, but no file.
SourceAccess GetAccessFromEnvironment();

}  // namespace lockstep
