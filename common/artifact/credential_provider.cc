#include "common/artifact/credential_provider.h"

#include <algorithm>
#include <experimental/scope>

#include "common/artifact/parallel_work.h"
#include "common/runtime/log.h"

namespace lockstep {
namespace {

constexpr size_t kMaxRememberedSecrets = 32;

// The absolute value keeps a backward clock step from extending the interval.
bool IsWithinRefreshInterval(const std::optional<WallTime>& start_time, WallTime now) {
  return start_time && std::chrono::abs(now - *start_time) < kMinCredentialRefreshInterval;
}

}  // namespace

ProfileState CredentialProvider::GetState(const Loader& load, const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  if (!HasUnexpiredCredentials(clock_())) WaitForLoad(lock, stop);
  if (!is_loading_ && IsLoadDue(clock_())) LoadState(lock, load);
  return state_;
}

ProfileState CredentialProvider::RefreshState(const ProfileState& refused, const Loader& load,
                                              const std::stop_token& stop) {
  std::unique_lock lock(mutex_);
  WaitForLoad(lock, stop);
  if (state_.settings == refused.settings && !IsWithinRefreshInterval(retry_time_, clock_())) {
    LoadState(lock, load);
    retry_time_ = load_time_;
  }
  return state_;
}

std::vector<std::string> CredentialProvider::GetSecrets() const {
  const std::scoped_lock lock(mutex_);
  return {secrets_.begin(), secrets_.end()};
}

bool CredentialProvider::HasUnexpiredCredentials(WallTime now) const {
  return state_.settings.HasCredentials() &&
         now < state_.settings.expiration.value_or(WallTime::max());
}

bool CredentialProvider::IsLoadDue(WallTime now) const {
  if (!state_.settings.HasCredentials()) return !IsWithinRefreshInterval(load_time_, now);
  if (state_.error.empty() && !HasUnexpiredCredentials(now)) return true;
  return now >= refresh_time_ && !IsWithinRefreshInterval(load_time_, now);
}

void CredentialProvider::StoreState(ProfileState loaded, WallTime now) {
  load_time_ = now;
  state_.error = std::move(loaded.error);
  if (!state_.error.empty()) {
    retry_time_ = now;
    // An unreadable file must not replace a known endpoint either.
    if (state_.settings.HasCredentials() || !loaded.settings.HasAddress()) return;
  }
  state_.settings = std::move(loaded.settings);
  refresh_time_ = WallTime::max();
  if (const std::optional<WallTime>& expiration = state_.settings.expiration)
    refresh_time_ = *expiration - std::min(kCredentialRefreshMargin, (*expiration - now) / 2);
  for (const auto& secret : {state_.settings.secret_access_key, state_.settings.session_token}) {
    if (secret.empty()) continue;
    std::erase(secrets_, secret);  // A value that is still in use must not be evicted.
    secrets_.push_back(secret);
    if (secrets_.size() > kMaxRememberedSecrets) secrets_.pop_front();
  }
}

void CredentialProvider::WaitForLoad(std::unique_lock<std::mutex>& lock,
                                     const std::stop_token& stop) {
  load_finished_.wait(lock, stop, [&] { return !is_loading_; });
  ThrowIfStopped(stop);
}

void CredentialProvider::LoadState(std::unique_lock<std::mutex>& lock, const Loader& load) {
  const std::string previous_error = state_.error;
  is_loading_ = true;
  lock.unlock();
  ProfileState loaded;
  {
    // If `load` throws, a waiting thread loads instead.
    const std::experimental::scope_exit finish_load([&] {
      lock.lock();
      is_loading_ = false;
      load_finished_.notify_all();
    });
    loaded = load();
    if (!loaded.error.empty() && loaded.error != previous_error) log::Warn("{}", loaded.error);
  }
  StoreState(std::move(loaded), clock_());
}

}  // namespace lockstep
