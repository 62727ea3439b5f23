#include "common/tls/client_context.h"

#include <openssl/ssl.h>

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/runtime/log.h"

namespace lockstep::tls {
namespace {

bool HasExpiredCertificate(const SSL_CTX& context) {
  const X509* const certificate = SSL_CTX_get0_certificate(&context);
  return certificate != nullptr && X509_cmp_current_time(X509_get0_notAfter(certificate)) <= 0;
}

}  // namespace

ClientContext::ClientContext(PemPaths paths) : paths_(std::move(paths)) { ReloadIfStale(); }

std::shared_ptr<SSL_CTX> ClientContext::LoadCurrent() {
  const std::scoped_lock lock(mutex_);
  try {
    ReloadIfStale();
    logged_error_.clear();
  } catch (const Error& error) {
    if (std::exchange(logged_error_, error.what()) != error.what())
      log::Warn("cannot reload the TLS files, so the previous ones stay in use: {}", error.what());
  }
  return context_;
}

void ClientContext::ReloadIfStale() {
  PemContents contents = ReadPemFiles(paths_);
  // An expired certificate is loaded again, so that its expiry is reported.
  if (context_ && contents == contents_ && !HasExpiredCertificate(*context_)) return;

  std::shared_ptr<SSL_CTX> context(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  if (!context) ThrowFailure("cannot create a TLS context: {}", TakeOpenSslError());
  // Keeps a higher minimum from the system's OpenSSL configuration.
  const int64_t min_version = SSL_CTX_get_min_proto_version(context.get());
  SSL_CTX_set_min_proto_version(context.get(), std::max<int64_t>(min_version, TLS1_2_VERSION));
  SSL_CTX_set_options(context.get(), SSL_OP_NO_RENEGOTIATION);
  SSL_CTX_set_verify(context.get(), SSL_VERIFY_PEER, nullptr);
  LoadPemContents(paths_, contents, *context);
  contents_ = std::move(contents);
  context_ = std::move(context);
}

}  // namespace lockstep::tls
