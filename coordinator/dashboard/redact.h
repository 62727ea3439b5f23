// Removes secrets from text for the dashboard, which has no authentication. Pure.
#pragma once

#include <string>
#include <string_view>

namespace lockstep {

// Substitutes "(hidden)" for a URL's user, password and query, for bearer and basic credentials,
// and for the value in `token=...` or `"token": "..."`, as also for passwords, secrets and keys.
std::string RedactSecrets(std::string_view text);

}  // namespace lockstep
