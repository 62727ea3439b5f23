#include "common/storage/lock_budget.h"

#include <algorithm>

#include "common/storage/lock_owners.h"

namespace lockstep {

QueuePosition GetQueuePosition(const std::string& owner, const std::vector<std::string>& queue,
                               const std::vector<SlotHolder>& slots) {
  const auto find_index = [&](const std::string& contender) {
    return std::ranges::find(queue, contender, zk::GetContenderOwner) - queue.begin();
  };
  QueuePosition position{.ahead_count = static_cast<int>(find_index(owner))};
  for (const SlotHolder& slot : slots) {
    const std::string agent = MakeAgentOwner(slot.node, slot.dataset);
    const auto index = find_index(agent);
    if (index < position.ahead_count || agent == owner) continue;
    position.other_slots.push_back(slot);
    position.blocks_slot_holder = position.blocks_slot_holder || index < std::ssize(queue);
  }
  return position;
}

}  // namespace lockstep
