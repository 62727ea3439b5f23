#include "agent/haproxy/gate_counts.h"

#include <fmt/format.h>
#include <gtest/gtest.h>

namespace lockstep {
namespace {

// The counters of the server with id 1.
struct GateSample {
  std::string name = "old";
  std::string status = "no check";
  int64_t sent_count = 0;
  int64_t response_count = 0;
  int in_flight_count = 0;
  int client_abort_count = 0;
  int response_error_count = 0;
  int pid = 7;
};

class GateCounts : public testing::Test {
 protected:
  RequestCountsByVersions TakeCounts(const GateSample& sample) {
    tracker.Update(
        fmt::format(
            "# pxname,svname,status,sid,stot,req_tot,scur,cli_abrt,eresp,wredis,wretr,econ,\n"
            "exact,{},{},1,{},{},{},{},{},0,0,0,\n\n"
            "0x1: key=67 use=0 exp=0 gpc0=0 http_req_cnt={}\n\nPid: {}\n",
            sample.name, sample.status, sample.sent_count, sample.response_count,
            sample.in_flight_count, sample.client_abort_count, sample.response_error_count,
            static_cast<uint32_t>(sample.response_count), sample.pid),
        servers);
    return tracker.TakeCounts();
  }

  GateServers servers{.pid = 7, .versions = {{{"exact", "old"}, "index=T1"}}};
  GateCountTracker tracker;
};

TEST_F(GateCounts, ATableCounterWrapsAround) {
  TakeCounts({.sent_count = UINT32_MAX, .response_count = UINT32_MAX});
  const int64_t total = int64_t{UINT32_MAX} + 5;
  EXPECT_EQ(
      TakeCounts({.sent_count = total, .response_count = total})["index=T1"].latency_buckets[3], 5);
}

TEST_F(GateCounts, AReusedServerIdCountsOnceItsVersionIsKnown) {
  TakeCounts({.sent_count = 4, .response_count = 4});
  const GateSample sample{.name = "new", .sent_count = 6, .response_count = 6};
  EXPECT_TRUE(TakeCounts(sample).empty());
  servers.versions = {{{"exact", "new"}, "index=T2"}};
  EXPECT_EQ(TakeCounts(sample)["index=T2"].request_count(), 2);
}

TEST_F(GateCounts, AnotherProcessIsIgnored) {
  EXPECT_TRUE(TakeCounts({.sent_count = 4, .response_count = 4, .pid = 8}).empty());
}

TEST_F(GateCounts, AbortsAfterTheHeadersDoNotHideLaterFailures) {
  GateSample sample{.sent_count = 50, .response_count = 50, .client_abort_count = 50};
  EXPECT_EQ(TakeCounts(sample)["index=T1"].error_count, 0);
  sample.sent_count += 5;
  sample.in_flight_count = 2;
  EXPECT_EQ(TakeCounts(sample)["index=T1"].error_count, 3);
  EXPECT_TRUE(TakeCounts(sample).empty());
}

TEST_F(GateCounts, RequestsClosedOnADisabledServerAreNotErrors) {
  EXPECT_TRUE(TakeCounts({.status = "MAINT", .sent_count = 1, .response_error_count = 1}).empty());
}

}  // namespace
}  // namespace lockstep
