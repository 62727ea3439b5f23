// Formats, parses and orders the znode names of lock contenders. Pure.
//
//   <owner>@<session>-lock-<sequence>             a contender of the sequential kind
//   <owner>@<session>-exclusive-lock-<sequence>   the winner of the exclusive kind's race
//   <id>__lock__<sequence>                        a kazoo Lock
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::zk {

enum class LockKind {
  kSequential,  // A fair queue, with any number of permits.
  kExclusive,   // A race for one fixed znode, with one permit and no order.
};

// Returns the contenders among `names` in queue order. Handles sequence counter wraparound.
std::vector<std::string> SortContenders(const std::vector<std::string>& names);

// Returns a contender's znode name without the sequence number.
std::string MakeContenderPrefix(LockKind kind, std::string_view owner, int64_t session);

// Returns "" for another library's contender.
std::string_view GetContenderOwner(std::string_view name);

// Whether the contender blocks all later ones regardless of their permit counts: it is of the
// exclusive kind, or another library's mutex.
bool IsExclusiveContender(std::string_view name);

}  // namespace lockstep::zk
