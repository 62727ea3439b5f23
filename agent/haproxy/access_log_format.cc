#include "agent/haproxy/access_log_format.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <vector>

#include "agent/haproxy/proxy_plan.h"
#include "common/base/text.h"
#include "common/base/units.h"

namespace lockstep {
namespace {

// HAProxy logs this for a variable that is unset or empty.
constexpr std::string_view kMissingField = "-";

nlohmann::ordered_json DecodeHexField(const std::string& field) {
  if (field == kMissingField) return nullptr;
  std::string text;
  for (size_t index = 0; index + 1 < field.size(); index += 2) {
    uint8_t byte = 0;
    std::from_chars(&field[index], &field[index + 2], byte, 16);
    text += static_cast<char>(byte);
  }
  return text;
}

// HAProxy logs -1 for a number that it does not have.
nlohmann::ordered_json DecodeNumberField(const std::string& field) {
  const int64_t number = std::atoll(field.c_str());
  if (number < 0) return nullptr;
  return number;
}

nlohmann::ordered_json FindNodeName(const std::string& server, const NodesByAddress& nodes) {
  if (server == kMissingField) return nullptr;
  const std::string address = ServerId{.name = server}.address();
  const auto found = nodes.find(address);
  return found == nodes.end() ? address : found->second;
}

}  // namespace

std::optional<AccessLogEntry> FormatAccessLogEntry(std::string_view record,
                                                   const NodesByAddress& nodes) {
  std::vector<std::string> parts = Split(record, ' ');
  std::array<std::string, 10> fields;
  if (parts.size() != fields.size()) return std::nullopt;
  std::ranges::move(parts, fields.begin());
  const auto& [time, _, client, status, duration, server, request_id, version, method, path] =
      fields;
  const int64_t time_us = std::atoll(time.c_str());
  if (time_us <= 0) return std::nullopt;
  const Duration time_ms(time_us / 1000);
  const nlohmann::ordered_json object{
      {"time", fmt::format("{}.{:03}Z", FormatTime(WallTime(time_ms), "%Y-%m-%dT%H:%M:%S"),
                           time_ms.count() % 1000)},
      {"client", client},
      {"request_id", DecodeHexField(request_id)},
      {"version", DecodeHexField(version)},
      {"node", FindNodeName(server, nodes)},
      {"method", DecodeHexField(method)},
      {"path", DecodeHexField(path)},
      {"status", DecodeNumberField(status)},
      {"duration_ms", DecodeNumberField(duration)}};
  return AccessLogEntry{
      time_us,
      object.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace) + "\n"};
}

}  // namespace lockstep
