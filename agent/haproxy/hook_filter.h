// Builds the pattern that blocks the gate's clients from the endpoints of URL hooks. Pure.
#pragma once

#include <optional>
#include <string>
#include <vector>

namespace lockstep {

// Returns a case-insensitive PCRE that matches each request target except the spellings of those
// `hook_urls` that are at {backend} or on `backend_port`, or "" if there are none. It is negated so
// that a match that hits a PCRE limit denies the request. Bytes of a URL appear only as hexadecimal
// escapes.
std::string BuildAllowedTargetPattern(const std::vector<std::string>& hook_urls,
                                      std::optional<int> backend_port);

}  // namespace lockstep
