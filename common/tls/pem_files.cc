#include "common/tls/pem_files.h"

#include <fcntl.h>
#include <fmt/chrono.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>
#include <sys/stat.h>

#include <algorithm>
#include <ctime>
#include <memory>
#include <ranges>
#include <vector>

#include "common/base/error.h"
#include "common/base/files.h"

namespace lockstep::tls {
namespace {

using BioPtr = std::unique_ptr<BIO, decltype(&BIO_free)>;
using CertificatePtr = std::unique_ptr<X509, decltype(&X509_free)>;
using KeyPtr = std::unique_ptr<EVP_PKEY, decltype(&EVP_PKEY_free)>;

constexpr size_t kMaxPemFileBytes = size_t{4} << 20;

std::string ReadKeyFile(const std::string& path) {
  const Fd file = OpenFile(path, O_RDONLY);
  std::string text = ReadAll(file, path, kMaxPemFileBytes);
  struct stat file_status{};
  if (::fstat(file.get(), &file_status) != 0) ThrowFileError("read", path);
  if ((file_status.st_mode & (S_IROTH | S_IWOTH)) != 0) {
    ThrowInvalidInput(
        "the key file {0} is accessible to all users (mode {1:03o}); run `chmod 600 {0}`", path,
        file_status.st_mode & ACCESSPERMS);
  }
  return text;
}

// The result points into `text`.
BioPtr OpenMemoryBio(const std::string& text) {
  BioPtr bio(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), BIO_free);
  if (!bio) throw std::bad_alloc();
  return bio;
}

// Replaces OpenSSL's prompt on the terminal. Sets the bool at `is_encrypted`, unless that is null.
int RefusePassphrase(char* /*buffer*/, int /*size*/, int /*is_writing*/, void* is_encrypted) {
  if (is_encrypted != nullptr) *static_cast<bool*>(is_encrypted) = true;
  return -1;
}

// Returns at least one certificate.
std::vector<CertificatePtr> ParseCertificates(const std::string& path, const std::string& text) {
  ERR_clear_error();
  const BioPtr bio = OpenMemoryBio(text);
  std::vector<CertificatePtr> certificates;
  while (X509* certificate = PEM_read_bio_X509_AUX(bio.get(), nullptr, RefusePassphrase, nullptr))
    certificates.emplace_back(certificate, X509_free);
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE) {
    ThrowInvalidInput("certificate {} in {} is malformed: {}", certificates.size() + 1, path,
                      TakeOpenSslError());
  }
  ERR_clear_error();
  if (certificates.empty()) ThrowInvalidInput("{} contains no PEM certificate", path);
  return certificates;
}

KeyPtr ParsePrivateKey(const std::string& path, const std::string& text) {
  bool is_encrypted = false;
  KeyPtr key(
      PEM_read_bio_PrivateKey(OpenMemoryBio(text).get(), nullptr, RefusePassphrase, &is_encrypted),
      EVP_PKEY_free);
  ERR_clear_error();
  if (key) return key;
  if (is_encrypted)
    ThrowInvalidInput("the key in {} is encrypted; decrypt it with `openssl pkey`", path);
  ThrowInvalidInput("{} contains no valid PEM private key", path);
}

std::string FormatCertificateTime(const ASN1_TIME* time) {
  std::tm fields{};
  if (ASN1_TIME_to_tm(time, &fields) != 1) return "an invalid time";
  return fmt::format("{:%Y-%m-%d %H:%M:%S} UTC", fields);
}

// Returns an empty string if `certificate` is within its validity period.
std::string DescribeValidityError(const CertificatePtr& certificate) {
  const ASN1_TIME* const not_before = X509_get0_notBefore(certificate.get());
  const ASN1_TIME* const not_after = X509_get0_notAfter(certificate.get());
  if (X509_cmp_current_time(not_after) <= 0)
    return "expired at " + FormatCertificateTime(not_after);
  if (X509_cmp_current_time(not_before) >= 0)
    return "is not valid until " + FormatCertificateTime(not_before);
  return "";
}

void RequireValidCertificate(const std::string& path, const CertificatePtr& certificate) {
  if (const std::string error = DescribeValidityError(certificate); !error.empty())
    ThrowInvalidInput("the certificate in {} {}", path, error);
}

void RequireLoaded(const std::string& path, int64_t result) {
  if (result != 1) ThrowInvalidInput("OpenSSL rejects {}: {}", path, TakeOpenSslError());
}

void LoadAuthorities(const std::string& path, const std::string& text, SSL_CTX& context) {
  const std::vector<CertificatePtr> authorities = ParseCertificates(path, text);
  // A bundle may contain expired authorities beside valid ones.
  if (std::ranges::none_of(authorities, &std::string::empty, DescribeValidityError))
    RequireValidCertificate(path, authorities.front());
  X509_STORE* const store = SSL_CTX_get_cert_store(&context);
  for (const CertificatePtr& authority : authorities)
    RequireLoaded(path, X509_STORE_add_cert(store, authority.get()));
  // Trusts an intermediate authority in the file without its root.
  X509_STORE_set_flags(store, X509_V_FLAG_PARTIAL_CHAIN);
}

void LoadIdentity(const PemPaths::Identity& paths, const PemContents& contents, SSL_CTX& context) {
  const std::vector<CertificatePtr> chain =
      ParseCertificates(paths.certificate, contents.certificate);
  RequireValidCertificate(paths.certificate, chain.front());
  const KeyPtr key = ParsePrivateKey(paths.key, contents.key);
  if (X509_check_private_key(chain.front().get(), key.get()) != 1) {
    ERR_clear_error();
    ThrowInvalidInput("the key in {} does not match the certificate in {}", paths.key,
                      paths.certificate);
  }
  RequireLoaded(paths.certificate, SSL_CTX_use_certificate(&context, chain.front().get()));
  for (const CertificatePtr& intermediate : chain | std::views::drop(1))
    RequireLoaded(paths.certificate, SSL_CTX_add1_chain_cert(&context, intermediate.get()));
  RequireLoaded(paths.key, SSL_CTX_use_PrivateKey(&context, key.get()));
}

}  // namespace

PemContents ReadPemFiles(const PemPaths& paths) try {
  PemContents contents{.ca = ReadFile(paths.ca, kMaxPemFileBytes)};
  if (paths.identity) {
    contents.certificate = ReadFile(paths.identity->certificate, kMaxPemFileBytes);
    contents.key = ReadKeyFile(paths.identity->key);
  }
  return contents;
} catch (const Error& error) {
  ThrowInvalidInput("{}", error.what());
}

void LoadPemContents(const PemPaths& paths, const PemContents& contents, SSL_CTX& context) {
  LoadAuthorities(paths.ca, contents.ca, context);
  if (paths.identity) LoadIdentity(*paths.identity, contents, context);
}

std::string TakeOpenSslError() {
  const char* const reason = ERR_reason_error_string(ERR_peek_error());
  ERR_clear_error();
  return reason != nullptr ? reason : "unknown OpenSSL error";
}

}  // namespace lockstep::tls
