#include "common/base/stored_format.h"

namespace lockstep::stored {
namespace {

// Limits the recursion depth when unknown fields are copied. Known fields nest 5 levels deep.
constexpr size_t kMaxDepth = 32;

FieldReader ParseDocument(simdjson::dom::parser& parser, std::string_view text,
                          int& format_number) {
  return WithErrorContext("damaged", [&] {
    if (text.empty()) ThrowFailure("the document is empty");
    Element root;
    simdjson::error_code error = parser.allocate(text.size(), kMaxDepth);
    if (error == simdjson::SUCCESS) error = parser.parse(text.data(), text.size()).get(root);
    if (error != simdjson::SUCCESS)
      ThrowFailure("invalid JSON: {}", simdjson::error_message(error));
    FieldReader fields(root);
    fields.Required(kFormatKey, format_number);
    if (format_number < 1)
      ThrowFailure("{}: expected 1 or more, got {}", kFormatKey, format_number);
    return fields;
  });
}

std::string UpgradeDocument(std::string_view text, int format_number, const StoredFormat& format) {
  try {
    nlohmann::json document = nlohmann::json::parse(text);
    for (int from = format_number; from < format.number; ++from) format.upgrade(document, from);
    document[kFormatKey] = format.number;
    return DumpJson(document);
  } catch (const nlohmann::json::exception& error) {
    ThrowFailure("damaged: cannot upgrade it from format {}: {}", format_number, error.what());
  }
}

}  // namespace

FieldReader OpenDocument(simdjson::dom::parser& parser, std::string_view text,
                         const StoredFormat& format) {
  int format_number = 0;
  FieldReader fields = ParseDocument(parser, text, format_number);
  if (format_number == format.number) return fields;
  if (format_number > format.number) {
    throw TooNewError(
        fmt::format("written in format {}, but this program reads format {}; upgrade it",
                    format_number, format.number));
  }
  return ParseDocument(parser, UpgradeDocument(text, format_number, format), format_number);
}

}  // namespace lockstep::stored
