// Divides a service's max_parallel budget among the contenders for its lock. Pure.
#pragma once

#include <string>
#include <vector>

#include "common/model/dataset.h"

namespace lockstep {

struct SlotHolder {
  std::string dataset;
  std::string node;
};

// The permits in use ahead of one contender. Each earlier contender uses one, since it may start at
// any moment. So does each other slot, whose owner may have crashed or lost the lock.
struct QueuePosition {
  int ahead_count = 0;
  std::vector<SlotHolder> other_slots;  // Slots whose owners are not ahead in the queue.
  bool blocks_slot_holder = false;  // One such owner is queued behind, so this one must requeue.

  [[nodiscard]] bool CanAcquire(int permits) const {
    return ConcurrencyBudget{permits, static_cast<int>(other_slots.size()), ahead_count}
               .free_count() > 0;
  }
};

// `queue` lists the lock's znodes in order. If `owner` is not in it, all of them count as ahead.
QueuePosition GetQueuePosition(const std::string& owner, const std::vector<std::string>& queue,
                               const std::vector<SlotHolder>& slots);

}  // namespace lockstep
