#include "tests/integration/data/origin.h"

#include <fmt/core.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <random>
#include <sstream>
#include <stdexcept>

namespace lockstep::test {
namespace {

constexpr const char* kCertificateScript = R"(
cd ..
new_certificate='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2'
$new_certificate -subj /CN=authority -keyout ca.key -out ca.pem
$new_certificate -subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key \
  -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE
)";

// One process, so that its log is in order.
constexpr const char* kNginxConfig = R"(
daemon off;
master_process off;
pid nginx.pid;
events {{}}
http {{
  log_format bytes $bytes_sent;
  access_log access.log bytes;
  client_body_temp_path temp;
  proxy_temp_path temp;
  fastcgi_temp_path temp;
  uwsgi_temp_path temp;
  scgi_temp_path temp;
  server {{
    listen {1};
    listen {2} ssl;
    ssl_certificate server.pem;
    ssl_certificate_key server.key;
    root www;
    limit_rate_after 1025k;
    if (-f {0}/stalling) {{ set $limit_rate 1; }}
    if (-f {0}/failing) {{ return 503; }}
    location = /ping {{ access_log off; return 204; }}
    location /no-ranges/ {{ alias www/; max_ranges 0; }}
    location /private/ {{ alias www/; auth_basic data; auth_basic_user_file passwords; }}
    location /to/ {{ if ($request_uri ~ ^/to/(127\.0\.0\.1:.*)) {{ return 302 http://$1; }} }}
  }}
}}
)";

void WaitForServer(const std::string& url, const Process& server, const fs::path& log) {
  const auto is_responding = [&] {
    return Process({"curl", "--silent", "--output", "/dev/null", url}, log).Wait() == 0;
  };
  if (!WaitUntil([&] { return server.Poll() || is_responding(); }) || server.Poll()) {
    throw std::runtime_error(url + " does not answer:\n" + ReadFileOrEmpty(log));
  }
}

}  // namespace

void SetSourceEnvironment(const std::map<std::string, std::string>& variables) {
  std::vector<std::string> inherited_names{"NETRC"};
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view text = *entry;
    if (text.starts_with("AWS_")) inherited_names.emplace_back(text.substr(0, text.find('=')));
  }
  for (const std::string& name : inherited_names) ::unsetenv(name.c_str());
  for (const auto& [name, value] : variables) ::setenv(name.c_str(), value.c_str(), 1);
}

std::string MakeRandomBytes(size_t byte_count, uint64_t seed) {
  std::mt19937_64 random(seed);
  std::string random_bytes(byte_count + sizeof(uint64_t), '\0');
  for (size_t offset = 0; offset < byte_count; offset += sizeof(uint64_t)) {
    const uint64_t word = random();
    std::memcpy(random_bytes.data() + offset, &word, sizeof word);
  }
  random_bytes.resize(byte_count);
  return random_bytes;
}

std::map<std::string, std::string> DescribeTree(const fs::path& root) {
  std::map<std::string, std::string> listing;
  for (const auto& entry : fs::recursive_directory_iterator(root)) {
    if (entry.path().filename() == "lockstep.manifest") continue;
    const auto mode = static_cast<unsigned>(entry.symlink_status().permissions());
    std::string& text = listing[entry.path().lexically_relative(root)];
    if (entry.is_symlink()) {
      text = "link to " + fs::read_symlink(entry).string();
    } else if (entry.is_directory()) {
      text = fmt::format("directory {:o}", mode);
    } else {
      text = fmt::format("file {:o} {} {:x}", mode, entry.file_size(),
                         std::hash<std::string>()(ReadFileOrEmpty(entry)));
    }
  }
  return listing;
}

Origin::Origin() {
  SetSourceEnvironment({{"HOME", home()},
                        {"no_proxy", "*"},
                        {"SSL_CERT_FILE", home() / "ca.pem"},
                        {"AWS_ENDPOINT_URL", "http://" + s3_port_.address()},
                        {"AWS_ACCESS_KEY_ID", kS3Key},
                        {"AWS_SECRET_ACCESS_KEY", kS3Secret},
                        {"AWS_SESSION_TOKEN", kS3Token}});
  fs::create_directory(root());
  RunShell(kCertificateScript);
  WriteTestFile(home() / ".netrc",
                fmt::format("machine 127.0.0.1 login node password {}\n", kWebPassword));
  WriteTestFile(home() / "passwords", fmt::format("node:{{PLAIN}}{}\n", kWebPassword));
  WriteTestFile(home() / "nginx.conf", fmt::format(kNginxConfig, home().string(),
                                                   http_port_.address(), https_port_.address()));
  nginx_.emplace(std::vector<std::string>{"setpriv", "--pdeathsig", "KILL", "/usr/sbin/nginx", "-e",
                                          "stderr", "-p", home(), "-c", home() / "nginx.conf"},
                 home() / "nginx.log");
  WaitForServer(http_url() + "/ping", *nginx_, home() / "nginx.log");
}

Origin::~Origin() {
  // Some of the directories are read-only.
  RemoveTree(root());
}

void Origin::RunShell(const std::string& script) const {
  const fs::path log = home() / "shell.log";
  fs::remove(log);
  const Process shell(
      {"bash", "-eo", "pipefail", "-c", "umask 022; cd \"$1\"; PATH=$2:$PATH\n" + script, "bash",
       root(), PROGRAMS_DIRECTORY},
      log, {{"LC_ALL", "C.UTF-8"}});
  if (shell.Wait() != 0) throw std::runtime_error(script + "\nfailed:\n" + ReadFileOrEmpty(log));
}

bool Origin::StartS3() {
  if (!fs::exists(RCLONE_PATH)) return false;
  // Each subdirectory of home() is a bucket.
  rclone_.emplace(
      std::vector<std::string>{"setpriv", "--pdeathsig", "KILL", RCLONE_PATH, "serve", "s3",
                               "--addr", s3_port_.address(), "--auth-key",
                               fmt::format("{},{}", kS3Key, kS3Secret), "--dir-cache-time=0s",
                               "--etag-hash=", "--skip-links", home()},
      home() / "rclone.log");
  WaitForServer("http://" + s3_port_.address(), *rclone_, home() / "rclone.log");
  return true;
}

void Origin::ClearFaults() const {
  fs::remove(directory_ / "failing");
  fs::remove(directory_ / "stalling");
}

uint64_t Origin::TakeBytesSent() {
  // Once this request is answered, every request that ended before it is in the log.
  WaitForServer(http_url() + "/ping", *nginx_, home() / "nginx.log");
  std::istringstream log(ReadFileOrEmpty(home() / "access.log"));
  uint64_t total = 0;
  for (uint64_t bytes = 0; log >> bytes;) total += bytes;
  return total - std::exchange(reported_bytes_, total);
}

}  // namespace lockstep::test
