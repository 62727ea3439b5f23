// Validates keys, values and settings. Each function throws an Error that names the invalid field.
#pragma once

#include <string_view>

#include "common/base/error.h"
#include "common/base/text.h"
#include "sdk/cache/policy.h"
#include "sdk/cache/store.h"

namespace lockstep::cache::internal {

inline void CheckSize(std::string_view field_name, std::string_view bytes, size_t max_bytes) {
  if (bytes.size() > max_bytes) {
    ThrowInvalidInput("the {} has {} bytes, and the limit is {}", field_name, bytes.size(),
                      max_bytes);
  }
}

inline void CheckKey(std::string_view key) { CheckSize("key", key, kMaxKeyBytes); }
inline void CheckValue(std::string_view value) { CheckSize("value", value, kMaxValueBytes); }

inline void CheckDuration(std::string_view field_name, Duration duration) {
  if (duration <= Duration::zero() || duration > kMaxDuration) {
    ThrowInvalidInput("{} must be from 1ms to 28 days, not {}ms", field_name, duration.count());
  }
}

inline void CheckPositive(std::string_view field_name, size_t count) {
  if (count == 0) ThrowInvalidInput("{} must be at least 1", field_name);
}

inline void CheckIdentifier(std::string_view field_name, std::string_view text) {
  constexpr std::string_view kAllowedCharacters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_";
  if (text.empty() || text.size() > 64 || text.find_first_not_of(kAllowedCharacters) != text.npos) {
    ThrowInvalidInput("{} must be 1 to 64 letters, digits and underscores, not {}", field_name,
                      Quote(text));
  }
}

inline const Policy& ValidateSettings(const Policy& policy) {
  CheckDuration("ttl", policy.ttl);
  CheckDuration("absent_ttl", policy.absent_ttl);
  CheckDuration("lease", policy.lease);
  CheckDuration("wait", policy.wait);
  CheckDuration("read_timeout", policy.read_timeout);
  CheckDuration("write_timeout", policy.write_timeout);
  CheckPositive("max_tries", policy.max_tries);
  const bool is_fraction = policy.refresh_after > 0 && policy.refresh_after <= 1;
  if (!is_fraction) ThrowInvalidInput("refresh_after must be above 0 and at most 1");
  return policy;
}

inline const StoreOptions& ValidateSettings(const StoreOptions& options) {
  CheckIdentifier("table", options.table);
  CheckPositive("max_connections", options.max_connections);
  CheckDuration("stall_timeout", options.stall_timeout);
  CheckDuration("silence_timeout", options.silence_timeout);
  return options;
}

}  // namespace lockstep::cache::internal
