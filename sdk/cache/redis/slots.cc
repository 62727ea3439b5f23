#include "sdk/cache/redis/slots.h"

#include <boost/crc.hpp>
#include <charconv>
#include <map>

#include "common/base/text.h"
#include "sdk/cache/failure.h"

namespace lockstep::cache::internal {
namespace {

// Parses the leading digits of `text`. Throws a Failure unless the number is in [0, `limit`).
int ParseBoundedInt(int limit, std::string_view text) {
  int number = -1;
  std::from_chars(text.data(), text.data() + text.size(), number);
  if (number < 0 || number >= limit) {
    ThrowCacheFailure(Fault::kUnavailable, "Redis returned an invalid port or slot: {}",
                      Quote(text));
  }
  return number;
}

}  // namespace

int ComputeHashSlot(std::string_view key) {
  if (const size_t open_brace = key.find('{'); open_brace != key.npos) {
    const size_t close_brace = key.find('}', open_brace);
    if (close_brace != key.npos && close_brace > open_brace + 1)
      key = key.substr(open_brace + 1, close_brace - open_brace - 1);
  }
  boost::crc_xmodem_t crc;
  crc.process_bytes(key.data(), key.size());
  return crc.checksum() % kSlotCount;
}

Address ParseNodeAddress(std::string_view text, const std::string& default_host) {
  text = text.substr(0, text.find('@'));
  const size_t colon = text.rfind(':');
  return {colon == 0 ? default_host : std::string(text.substr(0, colon)),
          ParseBoundedInt(65536, text.substr(colon + 1))};
}

std::vector<Shard> ParseShards(const std::string& nodes_reply, const std::string& default_host) {
  enum Column { kId, kAddress, kFlags, kPrimaryId, kFirstSlot = 8 };
  std::map<std::string, Shard> shards_by_primary_id;
  for (const std::string& line : Split(nodes_reply, '\n')) {
    const std::vector<std::string> columns = Split(line, ' ');
    if (columns.size() < kFirstSlot || columns[kFlags].find("noaddr") != std::string::npos)
      continue;
    const Address address = ParseNodeAddress(columns[kAddress], default_host);
    if (columns[kPrimaryId] != "-") {
      shards_by_primary_id[columns[kPrimaryId]].replicas.push_back(address);
      continue;
    }
    Shard& shard = shards_by_primary_id[columns[kId]];
    shard.primary = address;
    for (size_t i = kFirstSlot; i < columns.size(); ++i) {
      const std::string_view range = columns[i];
      if (range.starts_with('[')) continue;  // A slot that is migrating.
      shard.slot_ranges.emplace_back(
          ParseBoundedInt(kSlotCount, range),
          ParseBoundedInt(kSlotCount, range.substr(range.find('-') + 1)));
    }
  }
  std::vector<Shard> shards;
  for (auto& [id, shard] : shards_by_primary_id) {
    if (!shard.slot_ranges.empty()) shards.push_back(std::move(shard));
  }
  return shards;
}

std::string_view GetInfoField(std::string_view info, std::string_view name) {
  const std::string line_prefix = fmt::format("\n{}:", name);
  const size_t position = info.find(line_prefix);
  if (position == info.npos) return {};
  info.remove_prefix(position + line_prefix.size());
  return info.substr(0, info.find('\r'));
}

}  // namespace lockstep::cache::internal
