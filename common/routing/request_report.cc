#include "common/routing/request_report.h"

#include <fcntl.h>
#include <simdjson.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <vector>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/routing/version_header.h"

namespace lockstep {
namespace {

// Keeps the sums of many reports far from overflow.
constexpr uint64_t kMaxReportedCount = 1'000'000'000;
constexpr std::chrono::microseconds kLastBucketLatency = 2 * kLatencyBounds.back();

Fd OpenDatagramSocket(const fs::path& path, int flags, decltype(::connect)& bind_or_connect) {
  sockaddr_un address{.sun_family = AF_UNIX};
  std::string short_path = path;
  Fd directory;
  if (short_path.size() >= sizeof(address.sun_path)) {
    directory = Fd(::open(path.parent_path().c_str(), O_PATH | O_DIRECTORY | O_CLOEXEC));
    if (!directory) return Fd();
    short_path = fmt::format("/proc/self/fd/{}/{}", directory.get(), path.filename().string());
  }
  short_path.copy(address.sun_path, sizeof(address.sun_path) - 1);
  Fd socket(::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | flags, 0));
  if (!socket ||
      bind_or_connect(socket.get(), reinterpret_cast<sockaddr*>(&address), sizeof(address)) != 0)
    return Fd();
  return socket;
}

}  // namespace

std::string EncodeRequestReport(const RequestReport& report) {
  std::vector<std::string> pairs;
  for (size_t index = 0; index < kLatencyBucketCount; ++index) {
    if (report.counts.latency_buckets[index] == 0) continue;
    const auto latency = index < kLatencyBounds.size() ? kLatencyBounds[index] : kLastBucketLatency;
    pairs.push_back(fmt::format("[{},{}]", latency.count(), report.counts.latency_buckets[index]));
  }
  // Dataset names and version labels have no character that JSON escapes.
  return fmt::format(R"({{"versions":"{}","latencies":[{}],"errors":{}}})", report.versions,
                     Join(pairs, ","), report.counts.error_count);
}

RequestReport DecodeRequestReport(std::string_view text) {
  if (text.size() > kMaxRequestReportBytes)
    ThrowInvalidInput("it is longer than {} bytes", kMaxRequestReportBytes);
  simdjson::dom::parser parser;
  simdjson::dom::object object;
  if (parser.parse(text.data(), text.size()).get(object))
    ThrowInvalidInput("it is not a JSON object");

  std::string_view versions;
  if (object["versions"].get(versions) || !IsValidVersionHeader(versions))
    ThrowInvalidInput("versions: expected the value of a {} header", kVersionHeader);
  RequestReport report{.versions = FormatVersionHeader(ParseVersionHeader(versions))};

  simdjson::dom::array latencies;
  if (object["latencies"].get(latencies)) ThrowInvalidInput("latencies: expected an array");
  for (const simdjson::dom::element pair : latencies) {
    int64_t microseconds = 0;
    uint64_t count = 0;
    if (pair.at(0).get(microseconds) || pair.at(1).get(count) || microseconds < 0 ||
        count > kMaxReportedCount) {
      ThrowInvalidInput(
          "latencies: expected [MICROSECONDS, COUNT], as non-negative integers with COUNT up to {}",
          kMaxReportedCount);
    }
    report.counts.latency_buckets[GetLatencyBucket(std::chrono::microseconds(microseconds))] +=
        count;
  }

  const uint64_t request_count = report.counts.request_count();
  if (object["errors"].get(report.counts.error_count) || report.counts.error_count > request_count)
    ThrowInvalidInput("errors: expected an integer from 0 to the request count, {}", request_count);
  return report;
}

Fd BindDatagramSocket(const fs::path& path) { return OpenDatagramSocket(path, 0, ::bind); }

Fd ConnectDatagramSocket(const fs::path& path) {
  return OpenDatagramSocket(path, SOCK_NONBLOCK, ::connect);
}

}  // namespace lockstep
