// Runs the credential_process of an AWS profile. Any thread may call these functions. They throw an
// Error that contains neither the command nor its output, since both may contain secrets.
#pragma once

#include <stop_token>
#include <string>
#include <string_view>

#include "common/artifact/s3_settings.h"

namespace lockstep {

// Pure. Returns settings that have only credentials, which must be unexpired at `now`.
S3Settings ParseProcessCredentials(std::string_view output, WallTime now);

// Runs `command` with /bin/sh, and returns its standard output. Discards its standard error. Kills
// its process group and throws after `timeout`, 64 KiB of output, or a stop request.
std::string RunCredentialProcess(const std::string& command, Duration timeout,
                                 const std::stop_token& stop);

}  // namespace lockstep
