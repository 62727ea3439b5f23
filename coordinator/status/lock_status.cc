#include "coordinator/status/lock_status.h"

#include <algorithm>
#include <set>

#include "common/base/text.h"
#include "common/storage/lock_owners.h"

namespace lockstep {
namespace {

constexpr size_t kMaxDescriptionBytes = 200;

}  // namespace

std::string FormatContender(const std::string& contender, const std::string& description) {
  return description.empty()
             ? contender
             : description.substr(0, std::min(description.find('\n'), kMaxDescriptionBytes));
}

LockStatus SummarizeLock(const Fleet& fleet, const std::string& name,
                         const std::map<std::string, std::string>& descriptions) {
  LockStatus status{name};
  std::set<std::string> slot_owners;
  std::map<std::string, int> permits_by_owner;
  std::map<std::string, std::string> exclusive_waiters;  // Notes, by owner. They have no znode yet.
  for (const auto& [dataset_name, dataset] : fleet) {
    for (const auto& [node, record] : dataset.service(name).nodes) {
      if (!record.slot && record.lock_permits == 0) continue;
      const std::string owner = MakeAgentOwner(node, dataset_name);
      permits_by_owner[owner] = record.slot ? record.slot->lock_permits : record.lock_permits;
      if (record.slot) {
        slot_owners.insert(owner);
      } else if (dataset.spec && dataset.spec->exclusive_lock) {
        exclusive_waiters[owner] = dataset_name + " " + MakeNodeId(name, node);
      }
    }
  }

  const std::vector<std::string> queue = zk::SortContenders(GetKeys(descriptions));
  // The rule of `GetQueuePosition` in one pass, since the queue may have thousands of entries.
  std::set<std::string> slots_not_ahead = slot_owners;
  bool is_behind_exclusive = false;
  for (int index = 0; index < std::ssize(queue); ++index) {
    const std::string& contender = queue[index];
    const std::string owner(zk::GetContenderOwner(contender));
    const bool is_exclusive = zk::IsExclusiveContender(contender);
    // Another library's lock has one permit and ignores slots.
    const int permits =
        is_exclusive ? 1
                     : ParsePermitCount(contender).value_or(std::max(1, permits_by_owner[owner]));
    slots_not_ahead.erase(owner);
    const bool is_admitted = slot_owners.contains(owner) || owner.empty() ||
                             index + std::ssize(slots_not_ahead) < permits;
    const bool is_holder = !is_behind_exclusive && index < permits && is_admitted;
    (is_holder ? status.holders : status.waiters)
        .push_back(FormatContender(contender, descriptions.at(contender)));
    is_behind_exclusive = is_behind_exclusive || is_exclusive;
    exclusive_waiters.erase(owner);
  }
  for (const auto& [owner, description] : exclusive_waiters) status.waiters.push_back(description);
  return status;
}

}  // namespace lockstep
