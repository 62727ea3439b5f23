#include "common/artifact/aws_profile.h"

#include <algorithm>
#include <boost/algorithm/string.hpp>

#include "common/base/files.h"
#include "common/base/text.h"

namespace lockstep {
namespace {

constexpr size_t kMaxAwsFileBytes = 16 << 20;
constexpr std::string_view kUtf8ByteOrderMark = "\xEF\xBB\xBF";

// A comment starts with '#' or ';', at the start of `line` or after whitespace. Quoted text, as in
// the command of credential_process, contains no comment.
std::string RemoveComment(const std::string& line) {
  char open_quote = 0;
  for (size_t index = 0; index < line.size(); ++index) {
    const char character = line[index];
    if (character == '\\' && open_quote != '\'') {
      ++index;
    } else if (open_quote != 0) {
      if (character == open_quote) open_quote = 0;
    } else if (character == '"' || character == '\'') {
      open_quote = character;
    } else if ((character == '#' || character == ';') &&
               (index == 0 || line[index - 1] == ' ' || line[index - 1] == '\t')) {
      return line.substr(0, index);
    }
  }
  return line;
}

// Converts ` profile   "a b" ` to `profile a b`.
std::string NormalizeSectionHeader(std::string header) {
  boost::trim(header);
  const size_t space = header.find_first_of(" \t");
  if (space == std::string::npos) return header;
  return header.substr(0, space) + " " +
         boost::trim_copy_if(header.substr(space), boost::is_any_of(" \t\"'"));
}

class AwsFileParser {
 public:
  // Returns false if `line` is malformed.
  bool ParseLine(const std::string& line) {
    const std::string content = boost::trim_copy(RemoveComment(line));
    if (content.empty()) return true;
    if (content.starts_with('[')) {
      const size_t end = content.find(']');
      if (end == std::string::npos) return false;
      section_ = &file_[NormalizeSectionHeader(content.substr(1, end - 1))];
      parent_key_.clear();
      return true;
    }
    if (section_ == nullptr) return false;
    const size_t indent = line.find_first_not_of(" \t");
    const bool is_nested = !parent_key_.empty() && indent > parent_indent_;
    if (is_nested && !section_->at(parent_key_).empty()) {
      section_->at(parent_key_) += "\n" + content;  // The value continues on this line.
      return true;
    }
    const size_t separator = content.find_first_of("=:");
    if (separator == std::string::npos || separator == 0) return false;
    const std::string key = boost::to_lower_copy(boost::trim_copy(content.substr(0, separator)));
    (*section_)[is_nested ? parent_key_ + "." + key : key] =
        boost::trim_copy(content.substr(separator + 1));
    if (!is_nested) {
      parent_key_ = key;
      parent_indent_ = indent;
    }
    return true;
  }

  AwsFile TakeFile() { return std::move(file_); }

 private:
  AwsFile file_;
  AwsSection* section_ = nullptr;
  std::string parent_key_;  // The last key of `section_` that is not nested.
  size_t parent_indent_ = 0;
};

// Returns an empty value if `map` has no `key`.
template <typename Map>
typename Map::mapped_type GetOrEmpty(const Map& map, const std::string& key) {
  const auto entry = map.find(key);
  return entry == map.end() ? typename Map::mapped_type() : entry->second;
}

bool HasStaticKeys(const AwsSection& section) {
  return !GetOrEmpty(section, "aws_access_key_id").empty() ||
         !GetOrEmpty(section, "aws_secret_access_key").empty();
}

AwsProfile MakeStaticKeyProfile(const AwsSection& section) {
  return {.settings = {.access_key_id = GetOrEmpty(section, "aws_access_key_id"),
                       .secret_access_key = GetOrEmpty(section, "aws_secret_access_key"),
                       .session_token = GetOrEmpty(section, "aws_session_token")}};
}

// `merged` has the profile's settings from both files, and `credentials` those from that file.
AwsProfile SelectCredentialSource(const AwsSection& merged, const AwsSection& config,
                                  const AwsSection& credentials) {
  // The keys of such a profile are for assuming the role, and not for S3.
  if (!GetOrEmpty(merged, "role_arn").empty()) return {.unsupported_setting = "role_arn"};
  if (HasStaticKeys(credentials)) return MakeStaticKeyProfile(credentials);
  if (std::string command = GetOrEmpty(merged, "credential_process"); !command.empty()) {
    std::ranges::replace(command, '\n', ' ');
    return {.credential_process = std::move(command)};
  }
  if (HasStaticKeys(config)) return MakeStaticKeyProfile(config);
  for (const char* const key : {"sso_session", "sso_start_url", "login_session"}) {
    if (merged.contains(key)) return {.unsupported_setting = key};
  }
  return {};
}

std::string SelectProfileEndpoint(const AwsSection& profile, const AwsFile& config) {
  if (boost::iequals(GetOrEmpty(profile, "ignore_configured_endpoint_urls"), "true")) return "";
  const std::string services = GetOrEmpty(profile, "services");
  if (!services.empty() && !config.contains("services " + services))
    ThrowInvalidInput("the section that `services` names is not in the config file");
  const std::string endpoint =
      GetOrEmpty(GetOrEmpty(config, "services " + services), "s3.endpoint_url");
  return endpoint.empty() ? GetOrEmpty(profile, "endpoint_url") : endpoint;
}

AwsFile ReadAwsFile(const std::string& path) {
  std::error_code ignored;  // ReadFile() reports any other cause.
  if (fs::status(path, ignored).type() == fs::file_type::not_found) return {};
  return ParseAwsFile(ReadFile(path, kMaxAwsFileBytes), path);
}

}  // namespace

AwsFile ParseAwsFile(std::string_view text, const std::string& path) {
  if (text.starts_with(kUtf8ByteOrderMark)) text.remove_prefix(kUtf8ByteOrderMark.size());
  if (text.contains('\0')) ThrowInvalidInput("{} contains a null byte; save it as UTF-8", path);
  AwsFileParser parser;
  int line_number = 0;
  for (const std::string& line : Split(text, '\n')) {
    ++line_number;
    if (parser.ParseLine(line)) continue;
    ThrowInvalidInput("{}:{}: expected [SECTION], or KEY = VALUE in a section", path, line_number);
  }
  return parser.TakeFile();
}

AwsProfile SelectAwsProfile(const AwsProfileSource& source, const AwsFile& config,
                            const AwsFile& credentials) {
  std::string header = "profile " + source.name;
  if (source.name == "default") {
    if (!config.contains(header)) header = source.name;
  } else if (!config.contains(header) && !credentials.contains(source.name)) {
    ThrowInvalidInput("there is no [{}] in {}, and no [{}] in {}", header, source.config_path,
                      source.name, source.credentials_path);
  }
  const AwsSection config_section = GetOrEmpty(config, header);
  const AwsSection credentials_section = GetOrEmpty(credentials, source.name);
  AwsSection merged = credentials_section;
  merged.insert_range(config_section);  // Keeps the existing keys.
  AwsProfile profile = SelectCredentialSource(merged, config_section, credentials_section);
  profile.settings.region = GetOrEmpty(merged, "region");
  if (!source.ignore_endpoint) profile.settings.endpoint = SelectProfileEndpoint(merged, config);
  return profile;
}

AwsProfile ReadAwsProfile(const AwsProfileSource& source) {
  const AwsFile config = ReadAwsFile(source.config_path);
  return SelectAwsProfile(source, config, ReadAwsFile(source.credentials_path));
}

}  // namespace lockstep
