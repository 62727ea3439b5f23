// Reads one profile from the AWS shared config and credentials files. Any thread may call these
// functions. They throw an Error that names the file and line or the profile, but never a value.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "common/artifact/s3_settings.h"

namespace lockstep {

// A setting that is nested under another has a key such as "s3.endpoint_url".
using AwsSection = std::map<std::string, std::string>;
using AwsFile = std::map<std::string, AwsSection>;  // By header, such as "profile build".

// Where to find the profile. A file that is missing or has an empty path counts as empty.
struct AwsProfileSource {
  std::string name = "default";  // Any other profile must exist.
  std::string config_path;
  std::string credentials_path;
  bool ignore_endpoint = false;  // AWS_IGNORE_CONFIGURED_ENDPOINT_URLS.
};

// At most one of these is set: the credentials in `settings`, and the other two members.
struct AwsProfile {
  S3Settings settings;
  std::string credential_process;
  std::string unsupported_setting;  // Such as "role_arn".
};

// Pure. Accepts CRLF, a UTF-8 byte order mark, comments, indentation and repeated sections. `path`
// is for error messages.
AwsFile ParseAwsFile(std::string_view text, const std::string& path);

// Pure. Takes the credentials from the first of these: role_arn (unsupported), keys in
// `credentials`, credential_process, keys in `config`, and single sign-on (unsupported).
AwsProfile SelectAwsProfile(const AwsProfileSource& source, const AwsFile& config,
                            const AwsFile& credentials);

AwsProfile ReadAwsProfile(const AwsProfileSource& source);

}  // namespace lockstep
