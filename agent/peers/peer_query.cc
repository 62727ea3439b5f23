#include "agent/peers/peer_query.h"

#include <algorithm>
#include <array>
#include <charconv>
#include <utility>

#include "common/artifact/location.h"
#include "common/base/text.h"
#include "common/runtime/url.h"

namespace lockstep {
namespace {

constexpr std::array<std::string_view, 5> kResourceNames{"status", "manifest", "chunks", "archive",
                                                         "files"};

// The sum of an offset and a length then fits in an off_t.
constexpr uint64_t kMaxRangeValue = uint64_t{1} << 60;

// Parses `prefix` and a number at the start of `text`, and removes them.
bool ConsumeNumber(std::string_view& text, std::string_view prefix, uint64_t& number) {
  if (!text.starts_with(prefix)) return false;
  const auto result = std::from_chars(text.begin() + prefix.size(), text.end(), number);
  text = {result.ptr, text.end()};
  return result.ec == std::errc() && number <= kMaxRangeValue;
}

bool IsPlainFileName(const std::string& name) {
  return !name.empty() && name != "." && name != ".." && !name.contains('\0');
}

}  // namespace

std::string FormatPeerUrl(const std::string& address, const PeerQuery& query) {
  std::string path =
      fmt::format("{}/{}", query.part_id, kResourceNames.at(std::to_underlying(query.resource)));
  if (query.resource == PeerResource::kFile) path += "/" + query.path;
  std::string url = JoinLocation("http://" + address, path);
  if (query.has_range()) url += fmt::format("?offset={}&bytes={}", query.offset, query.bytes);
  return url;
}

std::optional<PeerQuery> ParsePeerTarget(std::string_view target) {
  if (!target.starts_with('/')) return std::nullopt;
  const size_t path_end = std::min(target.find('?'), target.size());
  const std::vector<std::string> names =
      Split(DecodePercentEscapes(std::string(target.substr(1, path_end - 1))), '/');
  if (names.size() < 2 || !std::ranges::all_of(names, IsPlainFileName)) return std::nullopt;
  const auto* const name = std::ranges::find(kResourceNames, names[1]);
  if (name == kResourceNames.end()) return std::nullopt;
  PeerQuery query{names[0], static_cast<PeerResource>(name - kResourceNames.begin()),
                  Join({names.begin() + 2, names.end()}, "/")};
  if (query.path.empty() == (query.resource == PeerResource::kFile)) return std::nullopt;

  std::string_view parameters = target.substr(path_end);
  if (query.has_range() && (!ConsumeNumber(parameters, "?offset=", query.offset) ||
                            !ConsumeNumber(parameters, "&bytes=", query.bytes) || query.bytes == 0))
    return std::nullopt;
  return parameters.empty() ? std::optional(std::move(query)) : std::nullopt;
}

}  // namespace lockstep
