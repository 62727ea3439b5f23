// The host name, the user name and random identifiers.
#pragma once

#include <string>

namespace lockstep {

std::string GetHostName();

// Returns "user@host". Under sudo, the user is $SUDO_USER.
std::string GetUserAtHost();

// Returns 16 random hexadecimal digits.
std::string GenerateRandomId();

}  // namespace lockstep
