// Caches the settings and credentials of an AWS profile, and decides when to load them again.
// Thread-safe, with no thread of its own: one caller loads for all. Calls throw only when a stop is
// requested or the loader throws. A failed load is reported in ProfileState::error.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <mutex>
#include <stop_token>
#include <string>
#include <vector>

#include "common/artifact/s3_settings.h"

namespace lockstep {

// Credentials are refreshed this long before they expire, or after half of a shorter lifetime.
inline constexpr Duration kCredentialRefreshMargin = std::chrono::minutes(5);
// Limits the loads that failures and refusals cause. It is below the default `missing_timeout`, so
// that a refused fetch gets a second refresh.
inline constexpr Duration kMinCredentialRefreshInterval = std::chrono::seconds(10);

struct ProfileState {
  S3Settings settings;  // After a failed load, the previous credentials if there were any.
  std::string error;    // Why the last load failed.

  bool operator==(const ProfileState&) const = default;
};

class CredentialProvider {
 public:
  using Loader = std::function<ProfileState()>;
  using WallClock = std::function<WallTime()>;

  explicit CredentialProvider(WallClock clock) : clock_(std::move(clock)) {}

  // Calls `load` if nothing is cached, the credentials expire soon, or there are none. Waits for
  // another thread's load only if there are no unexpired credentials.
  ProfileState GetState(const Loader& load, const std::stop_token& stop);

  // For a request with `refused` that the server has refused. Calls `load`, unless the cache
  // already has other settings or kMinCredentialRefreshInterval forbids it.
  ProfileState RefreshState(const ProfileState& refused, const Loader& load,
                            const std::stop_token& stop);

  // Returns the secret keys and session tokens of the latest loads. Never waits for a load.
  [[nodiscard]] std::vector<std::string> GetSecrets() const;

 private:
  // These require a lock on `mutex_`, which the last two release while they block.
  [[nodiscard]] bool HasUnexpiredCredentials(WallTime now) const;
  [[nodiscard]] bool IsLoadDue(WallTime now) const;
  void StoreState(ProfileState loaded, WallTime now);
  void WaitForLoad(std::unique_lock<std::mutex>& lock, const std::stop_token& stop);
  void LoadState(std::unique_lock<std::mutex>& lock, const Loader& load);

  const WallClock clock_;
  mutable std::mutex mutex_;
  std::condition_variable_any load_finished_;
  bool is_loading_ = false;
  ProfileState state_;
  std::optional<WallTime> load_time_;
  std::optional<WallTime> retry_time_;  // When a load last failed or followed a refusal.
  WallTime refresh_time_ = WallTime::max();
  std::deque<std::string> secrets_;
};

}  // namespace lockstep
