// Thread-safe in-memory fakes of a cache server and a database, with fault injection. Items never
// expire.
#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "sdk/cache/backend.h"
#include "sdk/cache/failure.h"
#include "sdk/cache/store.h"

namespace lockstep::cache::test {

class FakeBackend : public Backend {
 public:
  struct StoredItem {
    std::string bytes;
    Duration ttl;
  };

  std::optional<std::string> Get(std::string_view cache_key, Instant) override {
    const std::lock_guard lock(mutex_);
    ++get_call_count;
    if (is_down) ThrowCacheFailure(Fault::kUnavailable, "the cache is down");
    const auto found = items_.find(std::string(cache_key));
    return found == items_.end() ? std::nullopt : std::make_optional(found->second.bytes);
  }

  void Set(std::string_view cache_key, const Item& item, Instant) override {
    WriteIf(cache_key, &item, [](const StoredItem*) { return true; });
  }

  void Drop(std::string_view cache_key, Instant) override {
    WriteIf(cache_key, nullptr, [](const StoredItem*) { return true; });
  }

  bool Add(std::string_view cache_key, const Item& item, Instant) override {
    return WriteIf(cache_key, &item, [](const StoredItem* existing) { return !existing; });
  }

  bool Swap(std::string_view cache_key, std::string_view head, const Item& item, Instant) override {
    return WriteIf(cache_key, &item, HasPrefix{head});
  }

  bool Release(std::string_view cache_key, std::string_view head, Instant) override {
    return WriteIf(cache_key, nullptr, HasPrefix{head});
  }

  // Removes every item whose key contains `substring`.
  void Evict(std::string_view substring = "") {
    const std::lock_guard lock(mutex_);
    std::erase_if(items_,
                  [&](const auto& item) { return item.first.find(substring) != substring.npos; });
  }

  std::map<std::string, StoredItem> items() {
    const std::lock_guard lock(mutex_);
    return items_;
  }

  std::atomic<bool> is_down = false;
  std::atomic<bool> loses_replies = false;  // Writes take effect, then throw.
  std::atomic<int> get_call_count = 0;
  std::atomic<int> write_count = 0;

 private:
  struct HasPrefix {
    std::string_view head;
    bool operator()(const StoredItem* existing) const {
      return existing && existing->bytes.starts_with(head);
    }
  };

  bool WriteIf(std::string_view cache_key, const Item* item,
               const std::function<bool(const StoredItem*)>& precondition) {
    const std::lock_guard lock(mutex_);
    ++write_count;
    if (is_down) ThrowCacheFailure(Fault::kUnavailable, "the cache is down");
    const std::string key(cache_key);
    if (!precondition(items_.contains(key) ? &items_[key] : nullptr)) return false;
    items_.erase(key);
    if (item) items_[key] = {std::string(item->bytes), item->ttl};
    if (loses_replies) ThrowCacheFailure(Fault::kUnavailable, "the reply was lost");
    return true;
  }

  std::mutex mutex_;
  std::map<std::string, StoredItem> items_;
};

// Stores one row, shared by all keys, with no isolation between writers. Set after_load and
// may_commit before use.
class FakeStore : public Store {
 public:
  [[nodiscard]] std::string name() const override { return "fake"; }

  Loaded Load(std::string_view, Mode, Instant) override {
    Loaded loaded{row(), cacheable};
    after_load(++load_count);
    return loaded;
  }

  std::unique_ptr<PreparedWrite> Prepare(std::string_view, const Edit& edit, Instant) override {
    return std::make_unique<FakeWrite>(*this, edit.change(row()));
  }

  Row row() {
    const std::lock_guard lock(mutex_);
    return row_;
  }

  void set_row(const Row& row) {
    const std::lock_guard lock(mutex_);
    row_ = row;
  }

  std::function<void(int load_number)> after_load = [](int) {};
  std::function<bool()> may_commit = [] { return true; };
  std::atomic<bool> cacheable = true;
  std::atomic<int> load_count = 0;

 private:
  struct FakeWrite : PreparedWrite {
    FakeWrite(FakeStore& owner, Row new_row) : store(owner), row(std::move(new_row)) {}

    bool Commit(Instant) override {
      if (!store.may_commit()) return false;
      store.set_row(row);
      return true;
    }

    FakeStore& store;
    Row row;
  };

  std::mutex mutex_;
  Row row_ = "old";
};

}  // namespace lockstep::cache::test
