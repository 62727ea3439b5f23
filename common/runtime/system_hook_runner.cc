#include "common/runtime/system_hook_runner.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <boost/algorithm/string/replace.hpp>
#include <cctype>
#include <cerrno>
#include <csignal>
#include <experimental/scope>
#include <fstream>
#include <stop_token>

#include "common/base/error.h"
#include "common/base/files.h"
#include "common/base/text.h"
#include "common/runtime/coroutine.h"
#include "common/runtime/log.h"
#include "common/runtime/process.h"

namespace lockstep {
namespace {

// The maximum amount of a hook's output that is searched for `expected_output`.
constexpr size_t kMaxSearchedOutputBytes = 1 << 20;

constexpr size_t kTailBytes = 2000;
constexpr int kTailLines = 20;

std::string ReadFileTail(const fs::path& path, std::streamoff bytes) {
  std::ifstream file(path, std::ios::binary | std::ios::ate);
  const std::streamoff size = std::max<std::streamoff>(0, file.tellg());
  std::string text(std::min(size, bytes), '\0');
  file.seekg(size - std::ssize(text));
  text.resize(file.read(text.data(), std::ssize(text)).gcount());
  return text;
}

// Returns at most kTailLines lines and kTailBytes bytes, without trailing whitespace.
std::string GetLastLines(std::string output) {
  output.erase(output.find_last_not_of(" \t\r\n") + 1);
  size_t start = output.size();
  for (int line_count = 0; start > 0 && output.size() - start < kTailBytes; --start) {
    if (output[start - 1] == '\n' && ++line_count == kTailLines) break;
  }
  return output.substr(start);
}

std::string RedactAndTruncate(std::string output, const std::vector<std::string>& secrets) {
  for (const std::string& secret : secrets) boost::replace_all(output, secret, "(secret)");
  return GetLastLines(std::move(output));
}

// "PREVIOUS_VERSION" becomes "Lockstep-Hook-Previous-Version".
std::string MakeHookHeaderName(const std::string& variable) {
  std::string name = "Lockstep-Hook-";
  for (const char character : variable) {
    const char letter =
        name.ends_with('-') ? character : static_cast<char>(std::tolower(character));
    name += character == '_' ? '-' : letter;
  }
  return name;
}

size_t AppendResponseBody(char* bytes, size_t /*one*/, size_t count, void* body) {
  auto& buffer = *static_cast<std::string*>(body);
  buffer.append(bytes, std::min(count, kMaxSearchedOutputBytes - buffer.size()));
  return count;
}

int AbortIfStopped(void* stop, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
  return static_cast<const std::stop_token*>(stop)->stop_requested() ? 1 : 0;
}

// Blocks. Any 2xx status is success. The result's `output` is the start of the response body.
HookResult CallHttpHook(const HookCall& call, const std::stop_token& stop) {
  const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> curl_handle(curl_easy_init(),
                                                                        &curl_easy_cleanup);
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers(nullptr,
                                                                      &curl_slist_free_all);
  for (auto [variable, value] : call.variables) {
    // A directory name may contain a line break, which must not inject another header.
    std::ranges::replace_if(value, [](char c) { return c == '\r' || c == '\n'; }, ' ');
    const std::string header = fmt::format("{}: {}", MakeHookHeaderName(variable), value);
    headers.reset(curl_slist_append(headers.release(), header.c_str()));
  }

  if (!call.json_input.empty()) {
    headers.reset(curl_slist_append(headers.release(), "Content-Type: application/json"));
  }

  HookResult result;
  std::array<char, CURL_ERROR_SIZE> error{};
  CURL* const curl = curl_handle.get();
  curl_easy_setopt(curl, CURLOPT_URL, call.action.c_str());
  if (!call.use_get) curl_easy_setopt(curl, CURLOPT_POSTFIELDS, call.json_input.c_str());
  curl_easy_setopt(curl, CURLOPT_HTTPHEADER, headers.get());
  // A proxy from the environment could not reach the local service.
  if (!call.may_use_proxy) curl_easy_setopt(curl, CURLOPT_PROXY, "");
  curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
  curl_easy_setopt(curl, CURLOPT_TIMEOUT_MS, static_cast<long>(call.timeout.count()));
  curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, error.data());
  curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, &AppendResponseBody);
  curl_easy_setopt(curl, CURLOPT_WRITEDATA, &result.output);
  curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
  curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, &AbortIfStopped);
  curl_easy_setopt(curl, CURLOPT_XFERINFODATA, &stop);

  long status = 0;
  const CURLcode code = curl_easy_perform(curl);
  curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, &status);
  if (code != CURLE_OK) {
    result.error_message =
        fmt::format("got no answer: {}", error[0] ? error.data() : curl_easy_strerror(code));
  } else if (status / 100 != 2) {
    result.error_message = fmt::format("answered with status {}", status);
  }
  return result;
}

Coroutine<HookResult> RunHttpHook(Loop& loop, HookCall call) {
  std::stop_source stop;
  const std::experimental::scope_exit abort_request([&] { stop.request_stop(); });
  co_return co_await RunOnWorker(
      loop, [call, token = stop.get_token()] { return CallHttpHook(call, token); });
}

std::shared_ptr<Process> StartHookCommand(const HookCall& call, const fs::path& log_path) {
  std::map<std::string, std::string> environment;
  for (const auto& [variable, value] : call.variables) environment["LOCKSTEP_" + variable] = value;
  const fs::path input_path =
      call.json_input.empty() ? "/dev/null" : fs::path(log_path).replace_extension(".json");
  CreatePrivateDirectory(log_path.parent_path());
  fs::remove(log_path);
  if (!call.json_input.empty()) WriteFile(input_path, call.json_input);
  const std::string script =
      fmt::format(R"({} && exec /bin/sh -c "$2" <"$3")", kWritePidFileScript);
  return std::make_shared<Process>(
      std::vector<std::string>{"/bin/sh", "-c", script, "sh",
                               fs::path(log_path).replace_extension(".pid"), call.action,
                               input_path},
      log_path, environment);
}

Coroutine<HookResult> RunCommandHook(Loop& loop, HookCall call, fs::path log_path) {
  HookResult result;
  std::shared_ptr<Process> process;
  try {
    process = StartHookCommand(call, log_path);
  } catch (const std::exception& error) {
    result = {.error_message = fmt::format("could not start: {}", error.what()),
              .is_conclusive = false};
  }
  if (!process) {
    co_await Sleep(loop, Duration::zero());  // HookRunner::Run() never completes synchronously.
    co_return result;
  }
  bool was_killed = false;
  // Kills the whole process group, so that the shell's children do not survive.
  const auto kill_if_running = [&] {
    was_killed = !process->Poll();
    if (was_killed) process->SignalGroup(SIGKILL);
  };
  const std::experimental::scope_exit kill_on_cancellation(kill_if_running);
  const Subscription timeout_timer = loop.RunAfter(call.timeout, kill_if_running);
  if (const int code = co_await RunOnWorker(loop, [process] { return process->Wait(); })) {
    result.error_message = was_killed ? "timed out after " + FormatDuration(call.timeout)
                                      : fmt::format("exited with {}", code);
  }
  if (!result.error_message.empty() || !call.expected_output.empty())
    result.output = ReadFileTail(log_path, kMaxSearchedOutputBytes);
  // The launcher and the hook's output both need disk space.
  std::error_code ignored;
  result.is_conclusive = was_killed || fs::space(log_path, ignored).available > 0;
  co_return result;
}

// Runs `hook`, fails it if its output lacks `expected`, then redacts and truncates the output.
Coroutine<> ReportHookResult(Coroutine<HookResult> hook, std::string expected,
                             SecretSource get_secrets, std::function<void(HookResult)> done) {
  HookResult result = co_await hook;
  if (result.error_message.empty() && !expected.empty() && !ContainsLabel(result.output, expected))
    result.error_message = "did not report " + Quote(expected);
  result.output = RedactAndTruncate(std::move(result.output), get_secrets());
  done(std::move(result));
}

}  // namespace

std::string ReadOutputTail(const fs::path& path, const std::vector<std::string>& secrets) {
  return RedactAndTruncate(ReadFileTail(path, kMaxSearchedOutputBytes), secrets);
}

SystemHookRunner::SystemHookRunner(Loop& loop, fs::path log_directory, SecretSource get_secrets)
    : loop_(loop), log_directory_(std::move(log_directory)), get_secrets_(std::move(get_secrets)) {
  RestrictToOwner(log_directory_);
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(log_directory_, ignored)) {
    const fs::path& file = entry.path();
    if (file.extension() != ".pid") continue;
    const std::optional<ProcessRecord> hook = ReadPidFile(file);
    // Do not kill processes that a finished hook left in its group, such as the service.
    if (!hook || !IsProcessRunning(*hook)) continue;
    log::Warn("killing the orphaned {} hook of an earlier run", file.stem().string());
    if (::kill(-hook->pid, SIGKILL) != 0 && errno != ESRCH)
      ThrowFileError("kill the hook named in", file);
  }
}

Subscription SystemHookRunner::Run(const HookCall& call, std::function<void(HookResult)> done) {
  auto hook = IsHttpUrl(call.action)
                  ? RunHttpHook(loop_, call)
                  : RunCommandHook(loop_, call, log_directory_ / (call.name + ".log"));
  const auto running = std::make_shared<Coroutine<>>();
  running->Start(
      ReportHookResult(std::move(hook), call.expected_output, get_secrets_, std::move(done)));
  return running;
}

}  // namespace lockstep
