// The OpenSSL context of a TLS client, which is reloaded when its PEM files change on disk.
// Thread-safe. Only the constructor reports an invalid file by throwing.
#pragma once

#include <memory>
#include <mutex>
#include <string>

#include "common/tls/pem_files.h"

namespace lockstep::tls {

class ClientContext {
 public:
  // Throws as ReadPemFiles and LoadPemContents do.
  explicit ClientContext(PemPaths paths);

  [[nodiscard]] const PemPaths& paths() const { return paths_; }

  // Reads the files, and returns a context that requires TLS 1.2 or later and a trusted server
  // certificate. The caller must set the expected host. While the files are invalid, as between the
  // renewal of a certificate and of its key, logs the cause once and returns the previous context.
  [[nodiscard]] std::shared_ptr<ssl_ctx_st> LoadCurrent();

 private:
  void ReloadIfStale();

  const PemPaths paths_;
  std::mutex mutex_;  // Guards the members below.
  PemContents contents_;
  std::shared_ptr<ssl_ctx_st> context_;
  std::string logged_error_;
};

}  // namespace lockstep::tls
