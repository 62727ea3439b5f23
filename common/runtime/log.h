// Logging to standard error, as text or JSON. Thread-safe unless noted.
#pragma once

#include <fmt/core.h>

#include <functional>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep::log {

enum class Level { kInfo, kWarning, kError };
enum class Format { kText, kJson };

// Throws unless `text` is "text" or "json".
Format ParseFormat(std::string_view text);

// The context of a log entry. Any field may be empty.
struct Subject {
  std::string dataset;
  std::string node;  // As SERVICE/NODE.
  std::string version;
};

// `defaults` supplies the dataset and node for entries that leave them empty. Not thread-safe: call
// it while no other thread logs.
void Configure(Format format, Subject defaults = {});
Format GetFormat();

// `message` may be untrusted and have several lines. It cannot forge another log entry.
void Write(Level level, Subject subject, std::string_view message);

// Sends the text of each entry to `sink`, or to standard error if `sink` is empty. Not thread-safe:
// call it while no other thread logs.
void SetSink(std::function<void(Level, std::string_view)> sink);

template <typename... Args>
void Info(Subject subject, fmt::format_string<Args...> format, Args&&... args) {
  Write(Level::kInfo, std::move(subject), fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void Warn(Subject subject, fmt::format_string<Args...> format, Args&&... args) {
  Write(Level::kWarning, std::move(subject), fmt::format(format, std::forward<Args>(args)...));
}

// These overloads log with the default subject.
template <typename... Args>
void Info(fmt::format_string<Args...> format, Args&&... args) {
  Write(Level::kInfo, {}, fmt::format(format, std::forward<Args>(args)...));
}

template <typename... Args>
void Warn(fmt::format_string<Args...> format, Args&&... args) {
  Write(Level::kWarning, {}, fmt::format(format, std::forward<Args>(args)...));
}

}  // namespace lockstep::log
