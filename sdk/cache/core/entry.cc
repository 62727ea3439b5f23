#include "sdk/cache/core/entry.h"

#include <endian.h>
#include <unistd.h>

#include <cstring>

#include "sdk/cache/backend.h"
#include "sdk/cache/failure.h"

namespace lockstep::cache::internal {
namespace {

constexpr char kFormat = 1;
constexpr size_t kIdOffset = 2;
constexpr size_t kTableIdOffset = kHeaderBytes + sizeof(uint64_t);
constexpr size_t kValueOffset = kTableIdOffset + sizeof(TableId);
static_assert(kIdOffset + sizeof(Id) == kHeaderBytes);

enum Flag { kLeased = 1, kFilled = 2, kStrong = 4, kHasRow = 8, kAllFlags = 15 };

}  // namespace

Id GenerateId() {
  Id id;
  if (::getentropy(id.data(), id.size()) != 0)
    ThrowFailure("cannot generate an id: getentropy failed");
  return id;
}

Entry MakeLease() { return {.id = GenerateId(), .leased = true}; }

Entry MakeFilledEntry(Row row) {
  return {.id = GenerateId(), .filled = true, .row = std::move(row)};
}

std::string EncodeHeader(const Entry& entry) {
  const int flags = (entry.leased ? kLeased : 0) | (entry.filled ? kFilled : 0) |
                    (entry.strong ? kStrong : 0) | (entry.row ? kHasRow : 0);
  std::string head{kFormat, static_cast<char>(flags)};
  head.append(entry.id.data(), entry.id.size());
  return head;
}

std::string Encode(const Entry& entry) {
  const uint64_t refresh_at = htobe64(entry.refresh_at.time_since_epoch().count());
  std::string bytes = EncodeHeader(entry);
  bytes.append(reinterpret_cast<const char*>(&refresh_at), sizeof(refresh_at));
  bytes.append(entry.table_id.data(), entry.table_id.size());
  if (entry.row) bytes += *entry.row;
  return bytes;
}

Entry Decode(std::string bytes) {
  if (bytes.size() < kValueOffset || bytes[0] != kFormat || (bytes[1] & ~kAllFlags) != 0) {
    ThrowCacheFailure(Fault::kDamaged, "the cached entry is not in format {}", int{kFormat});
  }
  const auto has_flag = [flags = bytes[1]](Flag flag) { return (flags & flag) != 0; };
  Entry entry{
      .leased = has_flag(kLeased), .filled = has_flag(kFilled), .strong = has_flag(kStrong)};
  bytes.copy(entry.id.data(), entry.id.size(), kIdOffset);
  bytes.copy(entry.table_id.data(), entry.table_id.size(), kTableIdOffset);
  uint64_t refresh_at = 0;
  std::memcpy(&refresh_at, &bytes[kHeaderBytes], sizeof(refresh_at));
  entry.refresh_at = WallTime(Duration(static_cast<int64_t>(be64toh(refresh_at))));
  if (has_flag(kHasRow)) entry.row = std::move(bytes.erase(0, kValueOffset));
  return entry;
}

}  // namespace lockstep::cache::internal
