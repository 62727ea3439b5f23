#include "common/storage/lock_budget.h"

#include <gmock/gmock.h>

#include "common/zookeeper/lock_queue.h"
#include "coordinator/status/lock_status.h"
#include "tests/unit/dataset_builders.h"

namespace lockstep {
namespace {

using testing::ElementsAre;

TEST(LockBudget, CountsEveryContenderAheadAndEveryOtherSlotOfAnyDataset) {
  const std::vector<std::string> queue{"x,index@1-lock-1", "cmd@2-lock-2", "z,index@3-lock-3"};
  EXPECT_TRUE(GetQueuePosition("z,index", queue, {{"index", "x"}}).CanAcquire(3));
  const QueuePosition position = GetQueuePosition("z,index", queue, {{"model", "crashed"}});
  EXPECT_FALSE(position.CanAcquire(3));
  EXPECT_FALSE(position.blocks_slot_holder);
  EXPECT_TRUE(GetQueuePosition("cmd", queue, {{"index", "z"}}).blocks_slot_holder);
}

TEST(LockBudget, StatusShowsALockCommandAsWaitingIfASlotHolderHasNoContender) {
  Dataset dataset = test::MakeTwoServiceDataset(2, 2);
  const std::map<std::string, std::string> descriptions{{"id.permits=1@1-lock-1", "patch"}};
  EXPECT_THAT(SummarizeLock({{"index", dataset}}, "b", descriptions).holders, ElementsAre("patch"));
  test::GetNode(dataset, "b", "1").slot = Slot{"T2"};
  EXPECT_THAT(SummarizeLock({{"index", dataset}}, "b", descriptions).waiters, ElementsAre("patch"));
}

TEST(LockBudget, StatusListsExactlyTheAdmittedContendersAsHolders) {
  const std::vector<std::string> queue{"1,index@1-lock-1", "id.permits=3@2-lock-2",
                                       "2,index@3-lock-3", "3,index@4-lock-4"};
  std::map<std::string, std::string> descriptions;
  for (const std::string& contender : queue) descriptions[contender] = "";
  for (unsigned slot_mask = 0; slot_mask < 32; ++slot_mask) {
    Dataset dataset = test::MakeTwoServiceDataset(1, 5);
    std::vector<SlotHolder> slots;
    for (auto& [node, record] : dataset.services.at("b").nodes) {
      record.lock_permits = 3;
      if ((slot_mask >> (std::stoi(node) - 1) & 1U) == 0) continue;
      record.slot.emplace().lock_permits = 3;
      slots.push_back({"index", node});
    }
    std::vector<std::string> holders;
    for (size_t index = 0; index < 3; ++index) {
      const std::string owner(zk::GetContenderOwner(queue[index]));
      const bool has_slot = std::ranges::any_of(
          slots, [&](const SlotHolder& slot) { return slot.node + ",index" == owner; });
      if (has_slot || GetQueuePosition(owner, queue, slots).CanAcquire(3))
        holders.push_back(queue[index]);
    }
    EXPECT_EQ(SummarizeLock({{"index", dataset}}, "b", descriptions).holders, holders) << slot_mask;
  }
}

}  // namespace
}  // namespace lockstep
