// The stored form of the enums that znodes and routes.json both contain.
#pragma once

#include <array>

#include "common/base/stored_format.h"
#include "common/routing/routing_config.h"

namespace lockstep {

constexpr auto GetStoredNames(Protocol /*value*/) { return std::array{"http", "grpc"}; }

constexpr auto GetStoredNames(RouteState /*value*/) {
  return std::array{"serving", "absent", "withdrawn"};
}

}  // namespace lockstep
