// The simulated reload duration of each node, shared by main.cc and ideal_schedule.cc.
#pragma once

#include <functional>
#include <string>

#include "common/base/units.h"

namespace lockstep::bench {

// Returns 0.5 to 1.5 times `mean`, determined by a hash of `node_id`.
inline Duration GetReloadTime(const std::string& node_id, Duration mean) {
  const auto offset = std::hash<std::string>()(node_id) % static_cast<size_t>(mean.count() + 1);
  return mean / 2 + Duration(offset);
}

}  // namespace lockstep::bench
