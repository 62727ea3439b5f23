#include "common/runtime/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <nlohmann/json.hpp>

#include "common/base/error.h"
#include "common/base/text.h"

namespace lockstep::log {
namespace {

Format current_format = Format::kText;
Subject default_subject;
std::function<void(Level, std::string_view)> custom_sink;

// Indents continuation lines, so that they cannot be mistaken for new entries.
std::string FormatTextEntry(const Subject& subject, std::string_view message) {
  std::vector<std::string> names{subject.dataset, subject.node, subject.version};
  std::erase(names, "");
  const std::string entry =
      fmt::format("{}{}{}", Join(names, " "), names.empty() ? "" : ": ", message);
  return Join(Split(MakePrintable(entry), '\n'), "\n  | ");
}

// Emits only ASCII, since some log readers split lines at U+2028. Accepts invalid UTF-8 from hooks.
std::string EncodeJsonString(std::string_view text) {
  return nlohmann::json(text).dump(-1, ' ', true, nlohmann::json::error_handler_t::replace);
}

std::string FormatJsonMembers(const Subject& subject, std::string_view message) {
  std::string members;
  for (const auto& [key, value] : {std::pair("dataset", subject.dataset),
                                   {"node", subject.node},
                                   {"version", subject.version}}) {
    if (!value.empty()) members += fmt::format(R"("{}":{},)", key, EncodeJsonString(value));
  }
  return members + R"("message":)" + EncodeJsonString(message);
}

spdlog::logger MakeLogger(const char* pattern) {
  spdlog::logger logger("lockstep", std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger.set_pattern(pattern, spdlog::pattern_time_type::utc);
  return logger;
}

spdlog::level::level_enum ToSpdlogLevel(Level level) {
  if (level == Level::kInfo) return spdlog::level::info;
  return level == Level::kWarning ? spdlog::level::warn : spdlog::level::err;
}

}  // namespace

Format ParseFormat(std::string_view text) {
  if (text != "text" && text != "json")
    ThrowInvalidInput(R"({} is neither "text" nor "json")", Quote(text));
  return text == "json" ? Format::kJson : Format::kText;
}

void Configure(Format format, Subject defaults) {
  current_format = format;
  default_subject = std::move(defaults);
}

Format GetFormat() { return current_format; }

void SetSink(std::function<void(Level, std::string_view)> sink) { custom_sink = std::move(sink); }

void Write(Level level, Subject subject, std::string_view message) {
  if (subject.dataset.empty()) subject.dataset = default_subject.dataset;
  if (subject.node.empty()) subject.node = default_subject.node;
  if (custom_sink) return custom_sink(level, FormatTextEntry(subject, message));
  if (current_format == Format::kJson) {
    static spdlog::logger json_logger =
        MakeLogger(R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l",%v})");
    return json_logger.log(ToSpdlogLevel(level),
                           spdlog::string_view_t(FormatJsonMembers(subject, message)));
  }
  static spdlog::logger text_logger = MakeLogger("%Y-%m-%dT%H:%M:%S.%eZ %-7l %v");
  text_logger.log(ToSpdlogLevel(level), spdlog::string_view_t(FormatTextEntry(subject, message)));
}

}  // namespace lockstep::log
