// Preloaded into an agent, it sends that agent SIGKILL at the first C library call that matches the
// environment variable KILL_AT, which is "<function name> <path suffix>".
#include <dlfcn.h>
#include <sys/types.h>

#include <csignal>
#include <cstdlib>
#include <string_view>

namespace {

template <typename... Arguments>
int KillOrForward(const char* function_name, std::string_view path, Arguments... arguments) {
  const char* const kill_at = std::getenv("KILL_AT");
  const std::string_view kill_point = kill_at ? kill_at : "";
  const size_t space_index = kill_point.find(' ');
  if (kill_point.substr(0, space_index) == function_name &&
      path.ends_with(kill_point.substr(space_index + 1))) {
    std::raise(SIGKILL);
  }
  return reinterpret_cast<int (*)(Arguments...)>(::dlsym(RTLD_NEXT, function_name))(arguments...);
}

}  // namespace

// The assembler labels make these override the C library's functions without having to match its
// declarations.
int Open(const char* path, int flags, mode_t mode) __asm__("open");
int Link(const char* from, const char* to) __asm__("link");
int Remove(const char* path) __asm__("remove");
int Rename(int from_directory, const char* from, int to_directory, const char* to,
           unsigned flags) __asm__("renameat2");

int Open(const char* path, int flags, mode_t mode) {
  return KillOrForward("open", path, path, flags, mode);
}
int Link(const char* from, const char* to) { return KillOrForward("link", to, from, to); }
int Remove(const char* path) { return KillOrForward("remove", path, path); }
int Rename(int from_directory, const char* from, int to_directory, const char* to, unsigned flags) {
  return KillOrForward("renameat2", to, from_directory, from, to_directory, to, flags);
}
