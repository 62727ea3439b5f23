// The entry that is stored under one cache key, and its encoding. Field sizes in bytes:
//
//   1   format number
//   1   flags
//   16  id
//   8   refresh_at, in milliseconds since 1970, most significant byte first
//   16  table_id
//   ... the value
#pragma once

#include <array>
#include <string>

#include "sdk/cache/row.h"

namespace lockstep::cache::internal {

using Id = std::array<char, 16>;

// 128 random bits.
Id GenerateId();

struct Entry {
  Id id{};                // A loaded row keeps the id of the lease that it was loaded under.
  bool leased = false;    // A reader is loading the row, or a Mutex is held.
  bool filled = false;    // `row` is known, even if it is known to be absent.
  bool strong = false;    // `row` came from a load in strong mode.
  WallTime refresh_at{};  // A hint, so clocks need not agree. Zero means never.
  Row row;
  TableId table_id{};  // The table that `row` was loaded from.

  bool operator==(const Entry&) const = default;
};

Entry MakeLease();
Entry MakeFilledEntry(Row row);

// The first kHeaderBytes of the encoding.
std::string EncodeHeader(const Entry& entry);
std::string Encode(const Entry& entry);

// Throws a Failure of kind kDamaged if `bytes` is not a valid encoding.
Entry Decode(std::string bytes);

}  // namespace lockstep::cache::internal
