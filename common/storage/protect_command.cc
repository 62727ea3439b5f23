#include "common/storage/protect_command.h"

#include <fmt/core.h>

#include <boost/algorithm/string/replace.hpp>

#include "common/tls/client_context.h"

namespace lockstep {
namespace {

std::string FormatShellFlag(std::string_view flag, const std::string& value) {
  return fmt::format(" {} '{}'", flag, boost::replace_all_copy(value, "'", R"('\'')"));
}

}  // namespace

std::string FormatProtectCommand(const zk::SessionOptions& options,
                                 const std::string& operator_file) {
  std::string command = "lockstep access protect" + FormatShellFlag("--zk", options.address) +
                        FormatShellFlag("--zk-auth-file", operator_file);
  if (!options.tls_context) return command;
  const tls::PemPaths& pem_paths = options.tls_context->paths();
  command += FormatShellFlag("--zk-tls-ca", pem_paths.ca);
  if (pem_paths.identity) {
    command += FormatShellFlag("--zk-tls-cert", pem_paths.identity->certificate);
    command += FormatShellFlag("--zk-tls-key", pem_paths.identity->key);
  }
  return command;
}

}  // namespace lockstep
