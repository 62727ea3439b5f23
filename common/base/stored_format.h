// Encodes and decodes all the JSON that Lockstep stores. docs/internals.md has the rules for
// changing a format. This header is slow to compile: include it only where a format is defined.
//
// A struct is stored through a MapFields function in its namespace, which gives each member's key:
//
//   void MapFields(auto& fields, Slot& slot) {
//     fields.Required("version", slot.version);   // A document without this key is corrupt.
//     fields.Optional("zone", slot.zone, "any");  // An added key, with its value when missing.
//   }
//
// An enum is stored through GetStoredNames, which lists its values' names in order. Decoding throws
// an Error that names the key. It uses simdjson, because records are read far more than written.
#pragma once

#include <simdjson.h>

#include <algorithm>
#include <concepts>
#include <inplace_vector>
#include <ranges>
#include <string>
#include <string_view>
#include <type_traits>

#include "common/base/error.h"
#include "common/base/stored_json.h"
#include "common/base/unknown_fields.h"

namespace lockstep {

// One for each type of document.
struct StoredFormat {
  int number = 1;  // What this program writes.
  // Converts `document` from the format `from` to the format `from + 1`. Null while `number` is 1.
  void (*upgrade)(nlohmann::json& document, int from) = nullptr;
};

// The document has a higher format number than this program supports.
struct TooNewError : Error {
  explicit TooNewError(const std::string& message) : Error(ExitCode::kFailed, message) {}
};

namespace stored {

using Element = simdjson::dom::element;

// These limits leave room for additions to a count, or to a time in nanoseconds, without overflow.
inline constexpr int kMaxCount = 1'000'000'000;
inline constexpr int64_t kMaxMilliseconds = 8'000'000'000'000;
inline constexpr std::string_view kFormatKey = "format";

template <typename T>
concept IsOptional = requires(T value) { value.has_value(); };
template <typename T>
concept IsMap = requires { typename T::mapped_type; };

template <typename T>
concept IsNameSet = requires(T value) { T::FromNames(value.GetNames()); };

template <typename T>
void ReadValue(Element input, T& value);
template <typename T>
void WriteValue(nlohmann::json& output, const T& value);

template <typename Value>
Value GetAs(Element input, const char* expected) {
  Value value;
  if (input.get(value) != simdjson::SUCCESS) ThrowFailure("expected {}", expected);
  return value;
}

template <typename Number>
Number CheckRange(Number number, Number min, Number max) {
  if (number < min || number > max) ThrowFailure("{} is not between {} and {}", number, min, max);
  return number;
}

inline int64_t ReadInteger(Element input, int64_t max_magnitude) {
  return CheckRange(GetAs<int64_t>(input, "an integer"), -max_magnitude, max_magnitude);
}

class FieldReader {
 public:
  explicit FieldReader(Element input) : object_(GetAs<simdjson::dom::object>(input, "an object")) {}

  template <typename T>
  void Required(std::string_view key, T& value) {
    if (!ReadField(key, value)) ThrowFailure("{}: the key is missing", key);
  }

  template <typename T>
  void Optional(std::string_view key, T& value, const std::type_identity_t<T>& default_value) {
    if (!ReadField(key, value)) value = default_value;
  }

  // Returns the members that neither Required nor Optional has read.
  [[nodiscard]] UnknownFields CollectUnknownFields() const {
    if (object_.size() == read_keys_.size()) return {};
    std::string members;
    for (const auto& [key, value] : object_) {
      if (std::ranges::contains(read_keys_, key)) continue;
      members += fmt::format(",{}:{}", DumpJson(key), simdjson::minify(value));
    }
    if (members.empty()) return {};
    return {std::make_shared<const std::string>("{" + members.substr(1) + "}")};
  }

 private:
  static constexpr size_t kMaxKnownKeys = 64;

  template <typename T>
  bool ReadField(std::string_view key, T& value) {
    Element field;
    if (object_.at_key(key).get(field) != simdjson::SUCCESS) return false;
    read_keys_.push_back(key);
    try {
      ReadValue(field, value);
    } catch (const Error& error) {
      ThrowFailure("{}: {}", key, error.what());
    }
    return true;
  }

  simdjson::dom::object object_;
  std::inplace_vector<std::string_view, kMaxKnownKeys> read_keys_;
};

class FieldWriter {
 public:
  explicit FieldWriter(nlohmann::json& output) : output_(output) {}

  template <typename T>
  void Required(std::string_view key, const T& value) {
    WriteValue(output_[key], value);
  }

  // Omits a value that equals `default_value`, so that unused features take no space.
  template <typename T>
  void Optional(std::string_view key, const T& value,
                const std::type_identity_t<T>& default_value) {
    if (value != default_value) Required(key, value);
  }

 private:
  nlohmann::json& output_;
};

template <typename T>
void ReadStruct(FieldReader& fields, T& value) {
  MapFields(fields, value);
  if constexpr (requires { value.unknown; }) value.unknown = fields.CollectUnknownFields();
}

template <typename T>
void ReadValue(Element input, T& value) {
  if constexpr (std::same_as<T, bool>) {
    value = GetAs<bool>(input, "true or false");
  } else if constexpr (std::same_as<T, double>) {
    value = CheckRange(GetAs<double>(input, "a fraction"), 0.0, 1.0);
  } else if constexpr (std::same_as<T, int>) {
    value = static_cast<int>(ReadInteger(input, kMaxCount));
  } else if constexpr (std::integral<T>) {
    value = GetAs<T>(input, "an integer in range");
  } else if constexpr (std::is_enum_v<T>) {
    const auto name = GetAs<std::string_view>(input, "a string");
    const auto names = GetStoredNames(value);
    const auto match = std::ranges::find(names, name);
    if (match == names.end()) ThrowFailure("{} is not a known state", DumpJson(name));
    value = static_cast<T>(match - names.begin());
  } else if constexpr (std::same_as<T, std::string>) {
    value = GetAs<std::string_view>(input, "a string");
  } else if constexpr (std::same_as<T, Duration> || std::same_as<T, WallTime>) {
    value = T(Duration(ReadInteger(input, kMaxMilliseconds)));
  } else if constexpr (IsNameSet<T>) {
    decltype(value.GetNames()) names;
    ReadValue(input, names);
    value = T::FromNames(names);
  } else if constexpr (IsOptional<T>) {
    if (input.is_null()) return value.reset();
    ReadValue(input, value.emplace());
  } else if constexpr (IsMap<T>) {
    value.clear();
    for (const auto& member : GetAs<simdjson::dom::object>(input, "an object")) {
      ReadValue(member.value, value.try_emplace(value.end(), std::string(member.key))->second);
    }
  } else if constexpr (std::ranges::range<T>) {
    value.clear();
    for (const Element element : GetAs<simdjson::dom::array>(input, "an array")) {
      typename T::value_type item{};
      ReadValue(element, item);
      value.insert(value.end(), std::move(item));
    }
  } else {
    FieldReader fields(input);
    ReadStruct(fields, value);
  }
}

template <typename T>
void WriteValue(nlohmann::json& output, const T& value) {
  if constexpr (std::is_arithmetic_v<T> || std::same_as<T, std::string> ||
                std::same_as<T, Duration> || std::same_as<T, WallTime>) {
    output = value;
  } else if constexpr (std::is_enum_v<T>) {
    output = GetStoredNames(value).at(static_cast<size_t>(value));
  } else if constexpr (IsNameSet<T>) {
    WriteValue(output, value.GetNames());
  } else if constexpr (IsOptional<T>) {
    if (value) WriteValue(output, *value);
  } else if constexpr (IsMap<T>) {
    output = nlohmann::json::object();
    for (const auto& [key, member] : value) WriteValue(output[key], member);
  } else if constexpr (std::ranges::range<T>) {
    output = nlohmann::json::array();
    for (const auto& item : value) WriteValue(output.emplace_back(), item);
  } else {
    if constexpr (requires { value.unknown; }) {
      if (value.unknown.json) output = nlohmann::json::parse(*value.unknown.json);
    }
    FieldWriter fields(output);
    MapFields(fields, const_cast<T&>(value));  // FieldWriter only reads the members.
  }
}

// Parses `text` and, if its format is older than `format`, upgrades it. Throws TooNewError if it is
// newer. The result points into `parser`, and has already read the key "format".
FieldReader OpenDocument(simdjson::dom::parser& parser, std::string_view text,
                         const StoredFormat& format);

}  // namespace stored

template <typename T>
std::string EncodeDocument(const T& value, const StoredFormat& format) {
  nlohmann::json document;
  stored::WriteValue(document, value);
  document[stored::kFormatKey] = format.number;
  return DumpJson(document);
}

template <typename T>
T DecodeDocument(std::string_view text, const StoredFormat& format) {
  simdjson::dom::parser parser;
  stored::FieldReader fields = stored::OpenDocument(parser, text, format);
  T value{};
  try {
    stored::ReadStruct(fields, value);
  } catch (const TooNewError&) {
    throw;
  } catch (const Error& error) {
    ThrowFailure("damaged: {}", error.what());
  }
  return value;
}

}  // namespace lockstep
