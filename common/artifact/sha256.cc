#include "common/artifact/sha256.h"

#include <openssl/evp.h>

#include <array>
#include <boost/algorithm/hex.hpp>

#include "common/base/error.h"

namespace lockstep {
namespace {

void CheckOpenSslResult(int result) {
  if (result != 1) ThrowFailure("OpenSSL cannot compute SHA-256");
}

}  // namespace

Sha256::Sha256() : context_(EVP_MD_CTX_new(), &EVP_MD_CTX_free) {
  // Looked up once: the lookup costs more than hashing a small file.
  static const EVP_MD* const algorithm = EVP_MD_fetch(nullptr, "SHA256", nullptr);
  CheckOpenSslResult(EVP_DigestInit_ex(context_.get(), algorithm, nullptr));
}

void Sha256::Update(std::string_view bytes) {
  CheckOpenSslResult(EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size()));
}

std::string Sha256::Finish() {
  std::array<unsigned char, kHashBytes> digest{};
  CheckOpenSslResult(EVP_DigestFinal_ex(context_.get(), digest.data(), nullptr));
  CheckOpenSslResult(EVP_DigestInit_ex2(context_.get(), nullptr, nullptr));
  return {digest.begin(), digest.end()};
}

std::string EncodeHex(std::string_view bytes) {
  std::string text(2 * bytes.size(), '\0');
  boost::algorithm::hex_lower(bytes, text.begin());
  return text;
}

}  // namespace lockstep
