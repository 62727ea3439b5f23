// Read-only access to a value in a user-written JSON file. Each instance shares ownership of the
// parsed document. Invalid input throws an Error that names the file and the key.
#pragma once

#include <map>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/error.h"
#include "common/base/files.h"

namespace lockstep {

class UserJson {
 public:
  // Accept comments, CRLF and a UTF-8 byte order mark. Reject duplicate keys and more than 16
  // levels of nesting. Load also rejects a file larger than 1 MiB.
  static UserJson Load(const fs::path& file);
  static UserJson Parse(std::string_view text, const std::string& file_name);

  // Returns a string value, such as a flag's argument. Errors name `location`.
  static UserJson FromString(const std::string& text, const std::string& location);

  // Throws unless this is an object whose keys are all in `keys`.
  void RejectUnknownKeys(const std::vector<std::string>& keys) const;

  [[nodiscard]] std::optional<UserJson> Find(const std::string& key) const;
  [[nodiscard]] UserJson Require(const std::string& key) const;
  [[nodiscard]] std::map<std::string, UserJson> GetMembers() const;
  [[nodiscard]] std::vector<UserJson> GetItems() const;
  [[nodiscard]] bool GetBool() const;

  // Returns nullopt for an object. Throws unless this is an object or a boolean.
  [[nodiscard]] std::optional<bool> GetBoolUnlessObject() const;

  // Returns a string, or a number converted to a string.
  [[nodiscard]] std::string GetText() const;

  // Returns `parse(GetText())`, and prefixes any error message with GetLocation().
  template <typename Parser>
  [[nodiscard]] auto ParseWith(Parser parse) const {
    const std::string text = GetText();
    return WithErrorContext(GetLocation(), [&] { return parse(text); });
  }

  // Returns the file name and key path, as in "spec.json: services.a.calls[0]".
  [[nodiscard]] std::string GetLocation() const;

 private:
  UserJson(std::shared_ptr<const nlohmann::json> value, std::string file, std::string key_path)
      : value_(std::move(value)), file_(std::move(file)), key_path_(std::move(key_path)) {}

  void RequireType(bool has_expected_type, std::string_view expected) const;

  std::shared_ptr<const nlohmann::json> value_;
  std::string file_;
  std::string key_path_;
};

}  // namespace lockstep
