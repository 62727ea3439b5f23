#include "common/base/identity.h"

#include <fmt/core.h>
#include <pwd.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <cstdlib>
#include <random>

namespace lockstep {

std::string GetHostName() {
  utsname system_info{};
  ::uname(&system_info);
  return system_info.nodename;
}

std::string GetUserAtHost() {
  const passwd* const account = ::getpwuid(::getuid());
  const char* const sudo_user = std::getenv("SUDO_USER");
  const std::string process_user = account ? account->pw_name : std::to_string(::getuid());
  return fmt::format("{:.64}@{}", sudo_user ? sudo_user : process_user, GetHostName());
}

std::string GenerateRandomId() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}", random(), random());
}

}  // namespace lockstep
