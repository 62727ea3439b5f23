#include "common/artifact/credential_process.h"

#include <cctz/time_zone.h>
#include <poll.h>
#include <unistd.h>

#include <array>
#include <nlohmann/json.hpp>

#include "common/artifact/parallel_work.h"
#include "common/runtime/process.h"

namespace lockstep {
namespace {

constexpr size_t kMaxCredentialOutputBytes = 64 << 10;
constexpr int kProcessPollMilliseconds = 10;
constexpr int kCommandNotFoundExitCode = 127;

// Returns "" if `key` is absent or null.
std::string GetCredentialField(const nlohmann::json& output, const char* key) {
  const auto field = output.find(key);
  if (field == output.end() || field->is_null()) return "";
  if (!field->is_string())
    ThrowFailure("{} in the output of credential_process is not a string", key);
  return field->get<std::string>();
}

// A time without an offset is in UTC.
WallTime ParseExpiration(const std::string& text) {
  for (const char* const format : {"%Y-%m-%dT%H:%M:%E*S%Ez", "%Y-%m-%dT%H:%M:%E*S"}) {
    if (WallTime time; cctz::parse(format, text, cctz::utc_time_zone(), &time)) return time;
  }
  ThrowFailure(
      "Expiration in the output of credential_process is not a time such as 2030-01-02T15:04:05Z");
}

// Appends to `output`. Returns false if `pipe` has no data within `timeout_milliseconds`.
bool ReadAvailableOutput(const Pipe& pipe, int timeout_milliseconds, std::string& output) {
  pollfd request{.fd = pipe.reader.get(), .events = POLLIN};
  if (TEMP_FAILURE_RETRY(::poll(&request, 1, timeout_milliseconds)) <= 0) return false;
  std::array<char, 4096> buffer;
  const ssize_t byte_count = TEMP_FAILURE_RETRY(::read(request.fd, buffer.data(), buffer.size()));
  if (byte_count < 0) ThrowFileError("read", "the output of credential_process");
  output.append(buffer.data(), byte_count);
  return true;
}

}  // namespace

S3Settings ParseProcessCredentials(std::string_view output, WallTime now) {
  const auto object = nlohmann::json::parse(output, nullptr, /*allow_exceptions=*/false);
  if (!object.is_object()) ThrowFailure("the output of credential_process is not a JSON object");
  if (const auto version = object.find("Version"); version == object.end() || *version != 1)
    ThrowFailure(R"(the output of credential_process must have "Version": 1)");
  S3Settings credentials{.access_key_id = GetCredentialField(object, "AccessKeyId"),
                         .secret_access_key = GetCredentialField(object, "SecretAccessKey"),
                         .session_token = GetCredentialField(object, "SessionToken")};
  if (credentials.access_key_id.empty() || credentials.secret_access_key.empty())
    ThrowFailure("the output of credential_process must have AccessKeyId and SecretAccessKey");
  ValidateS3Settings(credentials);
  if (const std::string text = GetCredentialField(object, "Expiration"); !text.empty()) {
    const WallTime expiration = ParseExpiration(text);
    if (expiration <= now) {
      ThrowFailure("credential_process returned credentials that expired at {}; the time is {}",
                   FormatTime(expiration), FormatTime(now));
    }
    credentials.expiration = expiration;
  }
  return credentials;
}

std::string RunCredentialProcess(const std::string& command, Duration timeout,
                                 const std::stop_token& stop) {
  const Instant deadline = std::chrono::steady_clock::now() + timeout;
  // The output ends at the exit and not at end of file: a daemon may have inherited the pipe.
  const Pipe pipe(0);
  const Process process({"/bin/sh", "-c", R"(exec /bin/sh -c "$1" 2>/dev/null)", "sh", command},
                        pipe.writer);
  std::string output;
  for (;;) {
    const std::optional<int> exit_code = process.Poll();
    const bool has_read =
        ReadAvailableOutput(pipe, exit_code ? 0 : kProcessPollMilliseconds, output);
    if (exit_code && !has_read) {
      if (*exit_code == 0) return output;
      ThrowFailure("credential_process exited with {}; {}", *exit_code,
                   *exit_code == kCommandNotFoundExitCode ? "its command was not found"
                                                          : "run it to see its error output");
    }
    if (output.size() > kMaxCredentialOutputBytes)
      ThrowFailure("credential_process wrote more than {}", FormatBytes(kMaxCredentialOutputBytes));
    if (std::chrono::steady_clock::now() >= deadline)
      ThrowFailure("credential_process timed out after {}", FormatDuration(timeout));
    ThrowIfStopped(stop);
  }
}

}  // namespace lockstep
