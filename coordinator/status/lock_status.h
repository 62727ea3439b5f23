// Derives a lock's holders and waiters from its znodes and the node records. Pure.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "common/model/dataset.h"

namespace lockstep {

// Each contender is represented by its description, the value of its znode. A command that waits
// for an exclusive lock has no znode, so it is not listed.
struct LockStatus {
  std::string name;
  std::vector<std::string> holders;
  std::vector<std::string> waiters;  // In queue order.
};

// Returns the first line of `description`, truncated, or the znode name `contender` if
// `description` is empty.
std::string FormatContender(const std::string& contender, const std::string& description);

// `descriptions` maps the name of each of the lock's znodes to its value.
LockStatus SummarizeLock(const Fleet& fleet, const std::string& name,
                         const std::map<std::string, std::string>& descriptions);

}  // namespace lockstep
