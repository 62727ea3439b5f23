// Generates HAProxy's configuration. Names and addresses must already be validated. Pure.
#pragma once

#include <map>
#include <string>

#include "agent/haproxy/proxy_plan.h"

namespace lockstep {

// Relative to HAProxy's working directory.
inline constexpr const char* kAdminSocket = "admin.sock";

// Holds one subdirectory per configuration hash, with that configuration's internal sockets.
inline constexpr const char* kSocketsDirectory = "sockets";

// Returns the subdirectory for `config_hash`. It must exist before HAProxy starts.
std::string GetSocketDirectory(const std::string& config_hash);

// Returns the content of each file that the configuration refers to, by file name.
std::map<std::string, std::string> GetAuxiliaryFiles();

// Returns a configuration that starts in the state of `plan`. `config_hash` becomes its
// `description`, by which a later agent recognizes it.
std::string FormatHaproxyConfig(const ProxySettings& settings, const ProxyPlan& plan,
                                const std::string& config_hash);

}  // namespace lockstep
