// Holds the loaded versions of one dataset, and gives each request the version that it was admitted
// on. The service owns one for each dataset, and calls Load() and Unload() from its `load` and
// `unload` hook endpoints. Thread-safe. Load() propagates its loader's exception.
//
//   VersionedData<Index> indexes("index");
//   indexes.Load(version, [&] { return ReadIndex(data_path); });
//   const std::shared_ptr<const Index> index = indexes.Get(ticket);
#pragma once

#include <concepts>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include "sdk/routing/gate.h"

namespace lockstep {

template <typename T>
class VersionedData {
 public:
  explicit VersionedData(std::string dataset) : dataset_(std::move(dataset)) {}

  // Stores the result of `loader` as `version`, or does nothing if `version` is already loaded.
  // `loader` returns a T, or a non-null std::unique_ptr or std::shared_ptr to one. It runs on the
  // calling thread and blocks no request, but other loads and unloads wait for it, so it must not
  // call them. If it throws, nothing changes.
  template <std::invocable Loader>
  void Load(std::string_view version, Loader loader) {
    const std::lock_guard update_lock(update_mutex_);
    if (Find(version)) return;
    std::shared_ptr<const T> data;
    if constexpr (std::convertible_to<std::invoke_result_t<Loader>, std::shared_ptr<const T>>) {
      data = loader();
    } else {
      data = std::make_shared<const T>(loader());
    }
    const std::lock_guard lock(mutex_);
    data_by_version_.insert_or_assign(std::string(version), std::move(data));
  }

  // Does nothing if `version` is not loaded. The data is destroyed when no request uses it.
  void Unload(std::string_view version) {
    const std::lock_guard update_lock(update_mutex_);
    typename DataByVersion::node_type unloaded;  // Destroyed after `mutex_` is released.
    const std::lock_guard lock(mutex_);
    if (const auto found = data_by_version_.find(version); found != data_by_version_.end())
      unloaded = data_by_version_.extract(found);
  }

  // For a `reload` hook, which replaces whichever version is loaded.
  void UnloadAll() {
    const std::lock_guard update_lock(update_mutex_);
    DataByVersion unloaded;  // Destroyed after `mutex_` is released.
    const std::lock_guard lock(mutex_);
    unloaded.swap(data_by_version_);
  }

  // The data of the request's version, which stays valid for as long as the pointer is held. Null
  // if `ticket` is a refusal or its version is not loaded.
  [[nodiscard]] std::shared_ptr<const T> Get(const Ticket& ticket) const {
    const std::string_view version = ticket.version(dataset_);
    return version.empty() ? nullptr : Find(version);
  }

  // For a `health` hook, which has no ticket. Null if `version` is not loaded.
  [[nodiscard]] std::shared_ptr<const T> Find(std::string_view version) const {
    const std::lock_guard lock(mutex_);
    const auto found = data_by_version_.find(version);
    return found == data_by_version_.end() ? nullptr : found->second;
  }

 private:
  using DataByVersion = std::map<std::string, std::shared_ptr<const T>, std::less<>>;

  const std::string dataset_;
  // Serializes loads and unloads, so that the unload after a timed-out load hook frees its data.
  std::mutex update_mutex_;
  mutable std::mutex mutex_;  // Guards the map. Never held while data is loaded or destroyed.
  DataByVersion data_by_version_;
};

}  // namespace lockstep
