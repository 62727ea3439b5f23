// Reads and validates the PEM files of one TLS peer, and loads them into an OpenSSL context.
//
// Thread-safe and blocking. An invalid file throws an Error with ExitCode::kInvalidInput, which
// names the file and the cause, and never includes the file's content.
#pragma once

#include <optional>
#include <string>

struct ssl_ctx_st;

namespace lockstep::tls {

struct PemPaths {
  struct Identity {
    std::string certificate;  // The peer's own certificate, then any intermediate ones.
    std::string key;          // May be the same file as `certificate`.
  };

  std::string ca;  // The certificate authorities to trust.
  std::optional<Identity> identity;
};

// `certificate` and `key` are empty if there is no identity.
struct PemContents {
  std::string ca;
  std::string certificate;
  std::string key;

  bool operator==(const PemContents&) const = default;
};

// Throws if a file is unreadable, or if users outside its owner and group can access the key.
PemContents ReadPemFiles(const PemPaths& paths);

// Makes `context` trust the authorities and present the identity. `paths` are for error messages.
// Throws if a file is malformed, the identity's certificate or every authority is outside its
// validity period, or the key is encrypted or does not match the certificate.
void LoadPemContents(const PemPaths& paths, const PemContents& contents, ssl_ctx_st& context);

// Returns the reason of this thread's oldest OpenSSL error, and clears its error queue.
std::string TakeOpenSslError();

}  // namespace lockstep::tls
