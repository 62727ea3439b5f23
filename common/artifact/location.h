// Parses and joins data locations: absolute paths, and http://, https:// or s3:// URLs. Pure.
#pragma once

#include <string>
#include <string_view>

namespace lockstep {

enum class Scheme { kPath, kHttp, kS3, kCustom /* Only a fetch hook can read it. */ };
Scheme GetScheme(std::string_view location);

// Returns `url` without trailing slashes. Throws if it is malformed or has a user, password or
// query, which could store a secret in ZooKeeper. The error message omits the URL.
std::string ValidateSourceUrl(std::string url);

// Appends the relative, unescaped `path` to `location`, percent-encoding it for an HTTP URL.
std::string JoinLocation(const std::string& location, std::string_view path);

// These split off the last path component. The parent of a bare host or bucket is "".
std::string GetParentLocation(const std::string& location);
std::string GetBaseName(const std::string& location);

}  // namespace lockstep
