// Counts of fetched bytes, by where they came from. A plain value type.
#pragma once

#include <cstdint>
#include <string>

#include "common/base/units.h"

namespace lockstep {

struct FetchedBytes {
  uint64_t from_origin = 0;  // The origin is the source that the rollout names.
  uint64_t from_peers = 0;

  FetchedBytes& operator+=(const FetchedBytes& other) {
    from_origin += other.from_origin;
    from_peers += other.from_peers;
    return *this;
  }
  FetchedBytes operator-(const FetchedBytes& other) const {
    return {from_origin - other.from_origin, from_peers - other.from_peers};
  }

  // "64.0 MiB from the origin and 960.0 MiB from peers"
  [[nodiscard]] std::string text() const {
    return FormatBytes(from_origin) + " from the origin and " + FormatBytes(from_peers) +
           " from peers";
  }
  bool operator==(const FetchedBytes&) const = default;
};

}  // namespace lockstep
