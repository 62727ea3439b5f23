// The stored form of a Standby, which node records and an agent's state.json both contain.
#pragma once

#include <array>

#include "common/base/stored_format.h"
#include "common/model/node_record.h"

namespace lockstep {

constexpr auto GetStoredNames(StandbyPhase /*value*/) {
  return std::array{"none", "loading", "closed", "opening", "open", "draining", "unloading"};
}

void MapFields(auto& fields, Standby& standby) {
  fields.Required("version", standby.version);
  fields.Required("phase", standby.phase);
}

}  // namespace lockstep
