// The datagrams in which a service that has its own gate reports requests to its agent, and the
// Unix socket that carries them. docs/connect.md defines the format. Thread-safe.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "common/base/files.h"
#include "common/routing/request_counts.h"

namespace lockstep {

// In the data directory. It is not a valid dataset name.
inline constexpr std::string_view kRequestSocketName = ".requests.sock";
inline constexpr size_t kMaxRequestReportBytes = 16 << 10;

struct RequestReport {
  std::string versions;  // As FormatVersionHeader() gives them.
  RequestCounts counts;
  bool operator==(const RequestReport&) const = default;
};

std::string EncodeRequestReport(const RequestReport& report);

// Throws an Error that names the invalid field.
RequestReport DecodeRequestReport(std::string_view text);

// Both return an empty Fd and set errno on failure. `path` may be longer than a socket address if
// /proc is mounted. Only the connected socket is non-blocking.
Fd BindDatagramSocket(const fs::path& path);
Fd ConnectDatagramSocket(const fs::path& path);

}  // namespace lockstep
