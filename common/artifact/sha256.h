// Incremental SHA-256 through OpenSSL, and hexadecimal encoding. An OpenSSL failure throws Error.
#pragma once

#include <memory>
#include <string>
#include <string_view>

struct evp_md_ctx_st;

namespace lockstep {

inline constexpr size_t kHashBytes = 32;

class Sha256 {
 public:
  Sha256();
  void Update(std::string_view bytes);

  // Returns the 32-byte digest, and resets the state.
  std::string Finish();

 private:
  std::unique_ptr<evp_md_ctx_st, void (*)(evp_md_ctx_st*)> context_;
};

// Uses lowercase digits.
std::string EncodeHex(std::string_view bytes);

}  // namespace lockstep
