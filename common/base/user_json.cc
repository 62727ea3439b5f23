#include "common/base/user_json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "common/base/text.h"

namespace lockstep {
namespace {

using nlohmann::json;

constexpr size_t kMaxUserJsonBytes = size_t{1} << 20;
constexpr int kMaxNestingDepth = 16;

json ParseStrictly(std::string_view text) {
  if (text.contains('\0')) {
    ThrowInvalidInput(
        "this is not UTF-8 text (it has NUL bytes, as UTF-16 does); save it as UTF-8");
  }
  std::vector<std::set<std::string>> keys;
  const auto check = [&](int depth, json::parse_event_t event, const json& parsed) {
    if (depth > kMaxNestingDepth)
      ThrowInvalidInput("nested deeper than {} levels", kMaxNestingDepth);
    if (event == json::parse_event_t::object_start) keys.emplace_back();
    if (event == json::parse_event_t::object_end) keys.pop_back();
    if (event == json::parse_event_t::key && !keys.back().insert(parsed).second) {
      ThrowInvalidInput("the key {} appears twice in one object; keep one",
                        Quote(parsed.get<std::string>()));
    }
    return true;
  };
  try {
    return json::parse(text, check, /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const json::exception& error) {
    // "[json.exception.parse_error.101] parse error at line 3, column 7: ..."
    const std::string_view what = error.what();
    const size_t line_position = what.find("at line");
    const size_t start =
        line_position != std::string_view::npos ? line_position : what.find(' ') + 1;
    // Omit the input around the error, which may contain a secret.
    const size_t end = std::min(what.find("; last read:"), start + 300);
    ThrowInvalidInput("invalid JSON {}", what.substr(start, end - start));
  }
}

}  // namespace

UserJson UserJson::Load(const fs::path& file) {
  std::string text;
  try {
    text = ReadFile(file, kMaxUserJsonBytes);
  } catch (const Error& error) {
    ThrowInvalidInput("{}", error.what());
  }
  return Parse(text, file.string());
}

UserJson UserJson::Parse(std::string_view text, const std::string& file_name) {
  return {WithErrorContext(file_name,
                           [&] { return std::make_shared<const json>(ParseStrictly(text)); }),
          file_name, ""};
}

UserJson UserJson::FromString(const std::string& text, const std::string& location) {
  return {std::make_shared<const json>(text), location, ""};
}

void UserJson::RequireType(bool has_expected_type, std::string_view expected) const {
  if (!has_expected_type)
    ThrowInvalidInput("{}: expected {}, found {}", GetLocation(), expected, value_->type_name());
}

void UserJson::RejectUnknownKeys(const std::vector<std::string>& keys) const {
  for (const auto& [key, member] : GetMembers()) {
    // Editors read "$schema".
    if (std::ranges::contains(keys, key) || (key == "$schema" && key_path_.empty())) continue;
    ThrowInvalidInput("{}: {}", GetLocation(), DescribeUnknownName("key", key, keys));
  }
}

std::optional<UserJson> UserJson::Find(const std::string& key) const {
  RequireType(value_->is_object(), "an object in { }");
  const auto found = value_->find(key);
  if (found == value_->end()) return std::nullopt;
  return UserJson({value_, &*found}, file_, key_path_.empty() ? key : key_path_ + "." + key);
}

UserJson UserJson::Require(const std::string& key) const {
  std::optional<UserJson> found = Find(key);
  if (!found) ThrowInvalidInput("{}: the key {} is missing", GetLocation(), Quote(key));
  return *std::move(found);
}

std::map<std::string, UserJson> UserJson::GetMembers() const {
  RequireType(value_->is_object(), "an object in { }");
  std::map<std::string, UserJson> members;
  for (const auto& member : value_->items()) members.emplace(member.key(), Require(member.key()));
  return members;
}

std::vector<UserJson> UserJson::GetItems() const {
  RequireType(value_->is_array(), "a list in [ ]");
  std::vector<UserJson> items;
  for (const json& item : *value_)
    items.push_back({{value_, &item}, file_, fmt::format("{}[{}]", key_path_, items.size())});
  return items;
}

bool UserJson::GetBool() const {
  RequireType(value_->is_boolean(), "true or false");
  return *value_;
}

std::optional<bool> UserJson::GetBoolUnlessObject() const {
  if (value_->is_object()) return std::nullopt;
  RequireType(value_->is_boolean(), "an object in { }, true or false");
  return GetBool();
}

std::string UserJson::GetText() const {
  if (value_->is_number_float()) return fmt::format("{}", value_->get<double>());
  if (value_->is_number()) return value_->dump();
  RequireType(value_->is_string(), "a string or a number");
  std::string text = *value_;
  if (text.contains('\0')) ThrowInvalidInput("{}: a string may not contain NUL", GetLocation());
  return text;
}

std::string UserJson::GetLocation() const {
  return key_path_.empty() ? file_ : file_ + ": " + key_path_;
}

}  // namespace lockstep
