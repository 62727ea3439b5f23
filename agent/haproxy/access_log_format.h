// Converts the records in HAProxy's log ring into the lines of the access log. Pure.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

// A node's SERVICE/NODE, by its IP:PORT. A node's own name has the key layout::kLocalServer.
using NodesByAddress = std::map<std::string, std::string>;

struct AccessLogEntry {
  int64_t time_us = 0;  // Unix time.
  std::string line;     // A JSON object in ASCII, and a newline.
};

// Returns nullopt unless `record` has the format of kAccessLogTemplate in haproxy_config.cc.
std::optional<AccessLogEntry> FormatAccessLogEntry(std::string_view record,
                                                   const NodesByAddress& nodes);

}  // namespace lockstep
