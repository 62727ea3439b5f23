// Deduplicates loads within a process: threads that see the same lease share one result, and only
// one of them loads the row or polls for it. Thread-safe.
//
// Loads are keyed by lease id, not by cache key. A thread whose own lookup returned a lease knows
// that no write had dropped it when its read began. Another running load of the key may be older.
#pragma once

#include <future>
#include <map>
#include <mutex>

#include "sdk/cache/core/entry.h"

namespace lockstep::cache::internal {

class SingleFlight {
 public:
  // One thread's membership in the load under `lease_id`. The first participant is the leader, and
  // its destructor wakes the others.
  class Participant {
   public:
    Participant(SingleFlight& single_flight, const Id& lease_id)
        : single_flight_(single_flight), lease_id_(lease_id) {
      const std::lock_guard lock(single_flight_.mutex_);
      RowFuture& row_future = single_flight_.row_futures_[lease_id];
      if (!row_future.valid()) row_future = promise_.emplace().get_future();
      row_future_ = row_future;
    }
    Participant(const Participant&) = delete;
    Participant& operator=(const Participant&) = delete;
    ~Participant() { Finish(std::nullopt); }

    [[nodiscard]] bool is_leader() const { return promise_.has_value(); }

    // Called by the leader.
    void PublishRow(const Row& row) { Finish(std::make_optional(row)); }

    // Called by the others. Returns nullopt if the leader has published no row by `deadline`.
    [[nodiscard]] std::optional<Row> AwaitRow(Instant deadline) const {
      if (row_future_.wait_until(deadline) != std::future_status::ready) return std::nullopt;
      return row_future_.get();
    }

   private:
    void Finish(std::optional<Row> row) {
      if (!promise_) return;
      promise_->set_value(std::move(row));
      promise_.reset();
      const std::lock_guard lock(single_flight_.mutex_);
      single_flight_.row_futures_.erase(lease_id_);
    }

    SingleFlight& single_flight_;
    const Id lease_id_;
    std::optional<std::promise<std::optional<Row>>> promise_;
    std::shared_future<std::optional<Row>> row_future_;
  };

 private:
  using RowFuture = std::shared_future<std::optional<Row>>;

  std::mutex mutex_;
  std::map<Id, RowFuture> row_futures_;
};

}  // namespace lockstep::cache::internal
