// JSON serializers for optionals, durations and times. Slow to compile: include it only where a
// format is defined.
#pragma once

#include <chrono>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "common/base/units.h"

template <typename T>
struct nlohmann::adl_serializer<std::optional<T>> {
  static void to_json(json& out, const std::optional<T>& value) {
    if (value) out = *value;
  }
};

template <>
struct nlohmann::adl_serializer<std::chrono::milliseconds> {
  static void to_json(json& out, std::chrono::milliseconds value) { out = value.count(); }
};

template <>
struct nlohmann::adl_serializer<lockstep::WallTime> {
  static void to_json(json& out, lockstep::WallTime value) { out = value.time_since_epoch(); }
};

namespace lockstep {

// Replaces invalid UTF-8, which a hook's output may contain, with U+FFFD.
inline std::string DumpJson(const nlohmann::json& json, int indent = -1) {
  return json.dump(indent, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace lockstep
