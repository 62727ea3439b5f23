// Parses and formats the value of the Lockstep-Version header: "index=T2" or "index=T2, model=M5".
// Pure and thread-safe.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

inline constexpr const char* kVersionHeader = "Lockstep-Version";

// The HTTP status of a refusal. The service has not seen the request, so any caller may resend it.
inline constexpr int kRefusalStatus = 425;

// The header value with which a gateway accepts whichever versions the gate serves.
inline constexpr std::string_view kAnyVersion = "*";

// Dataset to version.
using Versions = std::map<std::string, std::string>;

// True if `header` is empty, or well-formed and at most 4,096 bytes long.
bool IsValidVersionHeader(std::string_view header);

std::optional<std::string_view> FindVersion(std::string_view header, std::string_view dataset);

// True unless `header` names a different version for one of the datasets in `versions`.
bool MatchesVersions(std::string_view header, const Versions& versions);

// Appends `dataset` unless `header` already names it: a forwarded version is never overwritten.
void AddVersionIfMissing(std::string& header, std::string_view dataset, std::string_view version);

// Omits the datasets whose version is empty.
std::string FormatVersionHeader(const Versions& versions);

// Requires IsValidVersionHeader(header).
Versions ParseVersionHeader(std::string_view header);

}  // namespace lockstep
