#include <gmock/gmock.h>

#include <future>
#include <random>

#include "sdk/cache/cached_store.h"
#include "sdk/cache/core/backoff.h"
#include "sdk/cache/core/read_decisions.h"
#include "sdk/cache/job_queue.h"
#include "sdk/cache/mutex.h"
#include "sdk/cache/net/url.h"
#include "sdk/cache/versioned_cache.h"
#include "tests/support/input_error.h"
#include "tests/support/test_utils.h"
#include "tests/unit/sdk/cache_fakes.h"

namespace lockstep::cache::test {
namespace {

using namespace std::chrono_literals;
using internal::Entry;
using internal::ReadAction;
using lockstep::test::CaptureInputError;
using lockstep::test::WaitUntil;
using testing::HasSubstr;
using testing::Not;

template <typename Action>
std::optional<Fault> CatchFault(Action action) {
  try {
    action();
  } catch (const Failure& failure) {
    return failure.fault();
  }
  return std::nullopt;
}

TEST(CacheEntry, RoundTripsThroughEncoding) {
  std::mt19937 random_engine(1);
  for (int i = 0; i < 1000; ++i) {
    const auto random_bool = [&] { return random_engine() % 2 == 0; };
    const Entry entry{internal::GenerateId(),
                      random_bool(),
                      random_bool(),
                      random_bool(),
                      WallTime(Duration(random_engine())),
                      random_bool()
                          ? Row()
                          : std::string(random_engine() % 3, static_cast<char>(random_engine())),
                      internal::GenerateId()};
    EXPECT_EQ(internal::Decode(Encode(entry)), entry);
    EXPECT_EQ(Encode(entry).substr(0, kHeaderBytes), EncodeHeader(entry));
  }
}

TEST(CacheEntry, MalformedBytesAreReportedAsCorrupt) {
  const std::string valid_bytes = Encode(internal::MakeLease());
  for (const std::string& bytes :
       {std::string(), valid_bytes.substr(0, valid_bytes.size() - 1), '\2' + valid_bytes.substr(1),
        "\1\x10" + valid_bytes.substr(2)}) {
    EXPECT_EQ(CatchFault([&] { internal::Decode(bytes); }), Fault::kDamaged);
  }
}

TEST(CacheDecisions, ChoosesTheReadActionFromTheEntry) {
  const WallTime now(1h);
  const auto choose_action = [&](const Entry& entry, Mode mode = Mode::kStrong) {
    return ChooseReadAction(entry, {mode}, now);
  };
  EXPECT_EQ(internal::ChooseReadAction(std::nullopt, {Mode::kStrong}, now),
            ReadAction::kAcquireLease);
  EXPECT_EQ(choose_action({.leased = true}), ReadAction::kWait);
  EXPECT_EQ(choose_action({.filled = true, .strong = true}), ReadAction::kServe);
  EXPECT_EQ(choose_action({.filled = true, .strong = true, .refresh_at = now + 1ms}),
            ReadAction::kServe);
  EXPECT_EQ(choose_action({.filled = true, .strong = true, .refresh_at = now}),
            ReadAction::kServeAndRefresh);
  EXPECT_EQ(choose_action({.leased = true, .filled = true, .strong = true, .refresh_at = now}),
            ReadAction::kServe);
  EXPECT_EQ(choose_action({.filled = true}, Mode::kEventual), ReadAction::kServe);
  EXPECT_EQ(choose_action({.filled = true}), ReadAction::kAcquireLease);
  EXPECT_EQ(choose_action({.filled = true, .strong = true, .table_id = {'x'}}),
            ReadAction::kAcquireLease);
  EXPECT_EQ(choose_action({.leased = true, .filled = true}), ReadAction::kWait);
}

TEST(CacheDecisions, JitterOnlyShortensTheTtl) {
  const Policy policy{.ttl = 100s, .absent_ttl = 1ms, .refresh_after = 0.5};
  const WallTime now(1h);
  EXPECT_EQ(internal::ComputeLifetime("", policy, now, 0).ttl, 100s);
  EXPECT_EQ(internal::ComputeLifetime("", policy, now, 1).ttl, 90s);
  EXPECT_EQ(internal::ComputeLifetime("", policy, now, 1).refresh_at, now + 45s);
  EXPECT_EQ(internal::ComputeLifetime(std::nullopt, policy, now, 1).ttl, 1ms);
  EXPECT_EQ(internal::ComputeLifetime("", {.refresh_after = 1}, now, 0).refresh_at, WallTime());
}

TEST(CacheDecisions, BackoffGrowsSlowlyToALimit) {
  EXPECT_EQ(internal::ComputeBackoffDelay(0, 0), 500us);
  EXPECT_EQ(internal::ComputeBackoffDelay(0, 1), 1ms);
  EXPECT_EQ(internal::ComputeBackoffDelay(1'000'000, 1), 50ms);
  size_t attempt_count = 0;
  for (auto total_delay = 0us; total_delay < 20ms;)
    total_delay += internal::ComputeBackoffDelay(attempt_count++, 1);
  EXPECT_LT(internal::ComputeBackoffDelay(attempt_count, 1), 4ms);
}

TEST(CacheUrl, IsDecodedAndNeverQuotedInErrors) {
  const internal::Url url = internal::ParseUrl("redis://me:p%40ss@[::1]/2?seed=b:7&seed=c", 6379);
  EXPECT_EQ(url.user + " " + url.password + " " + url.path, "me p@ss 2");
  EXPECT_EQ(url.address, (internal::Address{"::1", 6379}));
  EXPECT_EQ(url.seeds, (std::vector<internal::Address>{{"b", 7}, {"c", 6379}}));
  for (const char* invalid_url :
       {"redis://", "redis://:secret@h:x", "redis://u:1/secret@h", "redis://u:1#secret@h",
        "redis://h?secret=1", "redis://:secret%00@h"}) {
    EXPECT_THAT(CaptureInputError([&] { internal::ParseUrl(invalid_url, 1); }),
                AllOf(HasSubstr("the URL"), Not(HasSubstr("secret"))))
        << invalid_url;
  }
}

class CacheTest : public testing::Test {
 protected:
  // Starts a read, and blocks its load after it has read the row, until UnblockFirstLoad().
  void BlockFirstLoad(CachedStore& cached_store) {
    store->after_load = [this](int load_number) {
      EXPECT_TRUE(load_number != 1 || WaitUntil([this] { return unblocked_.load(); }));
    };
    first_read_ = StartRead(cached_store);
    ASSERT_TRUE(WaitUntil([this] { return store->load_count == 1; }));
  }

  Row UnblockFirstLoad() {
    unblocked_ = true;
    return first_read_.get();
  }

  static std::future<Row> StartRead(CachedStore& cached_store) {
    return std::async(std::launch::async, [&cached_store] { return cached_store.Get("k"); });
  }

  uint64_t GetCounter(Counter counter) { return cache.counters()[counter]; }

  static constexpr Policy kLongTimeouts{
      .wait = 1h, .max_tries = 1'000'000, .read_timeout = 1h, .write_timeout = 1h};
  const std::shared_ptr<FakeBackend> backend = std::make_shared<FakeBackend>();
  const std::shared_ptr<FakeStore> store = std::make_shared<FakeStore>();
  std::atomic<int> error_count = 0;
  Cache cache{backend,
              {.update_timeout = 1h, .on_error = [this](const std::string&) { ++error_count; }}};

 private:
  std::atomic<bool> unblocked_ = false;
  std::future<Row> first_read_;
};

TEST_F(CacheTest, AMissTakesThreeRequestsAndAHitOne) {
  CachedStore cached_store(cache, store);
  EXPECT_EQ(cached_store.Get("k"), "old");
  EXPECT_EQ(backend->get_call_count + backend->write_count, 3);
  EXPECT_EQ(cached_store.Get("k"), "old");
  EXPECT_EQ(backend->get_call_count + backend->write_count, 4);
  EXPECT_EQ(cache.counters().ByName().at("hits"), 1);
}

TEST_F(CacheTest, ThreadsShareALoadWithoutPolling) {
  CachedStore cached_store(cache, store, Mode::kStrong, kLongTimeouts);
  BlockFirstLoad(cached_store);
  std::vector<std::future<Row>> reads(20);
  for (std::future<Row>& read : reads) read = StartRead(cached_store);
  EXPECT_TRUE(WaitUntil([&] { return GetCounter(Counter::kWaits) == 20; }));
  EXPECT_EQ(backend->get_call_count, 21);
  UnblockFirstLoad();
  for (std::future<Row>& read : reads) EXPECT_EQ(read.get(), "old");
  EXPECT_EQ(store->load_count, 1);
}

TEST_F(CacheTest, AReadAfterAWriteDoesNotJoinAnOlderLoad) {
  CachedStore cached_store(cache, store, Mode::kStrong, kLongTimeouts);
  BlockFirstLoad(cached_store);
  cached_store.Put("k", "new");
  EXPECT_EQ(cached_store.Get("k"), "new");
  EXPECT_EQ(UnblockFirstLoad(), "old");
  EXPECT_EQ(cached_store.Get("k"), "new");
}

TEST_F(CacheTest, AnUncacheableRowIsNeitherSharedNorCached) {
  CachedStore cached_store(cache, store, Mode::kStrong, kLongTimeouts);
  store->cacheable = false;
  BlockFirstLoad(cached_store);
  store->set_row("new");
  std::future<Row> later_read = StartRead(cached_store);
  EXPECT_TRUE(WaitUntil([&] { return GetCounter(Counter::kWaits) == 1; }));
  EXPECT_EQ(UnblockFirstLoad(), "old");
  EXPECT_EQ(later_read.get(), "new");
  EXPECT_TRUE(backend->items().empty());
}

TEST_F(CacheTest, ALoaderThatThrowsReleasesItsLease) {
  CachedStore cached_store(cache, store);
  store->after_load = [](int load_number) {
    if (load_number == 1) throw std::logic_error("thrown by the loader");
  };
  EXPECT_THROW(cached_store.Get("k"), std::logic_error);
  EXPECT_TRUE(backend->items().empty());
  EXPECT_EQ(cached_store.Get("k"), "old");
  EXPECT_EQ(GetCounter(Counter::kLoadErrors), 1);
}

TEST_F(CacheTest, AWaiterFailsOrLoadsDirectlyAfterMaxTries) {
  CachedStore lease_holder(cache, store);
  BlockFirstLoad(lease_holder);
  Policy policy = kLongTimeouts;
  policy.max_tries = 5;
  EXPECT_EQ(CachedStore(cache, store, Mode::kStrong, policy).Get("k"), "old");
  EXPECT_EQ(backend->get_call_count, 1 + 5);
  EXPECT_EQ(GetCounter(Counter::kDirectLoads), 1);

  CachedStore no_direct_loads(cache, store, Mode::kStrong, {.wait = 5ms, .max_direct_loads = 0});
  EXPECT_EQ(CatchFault([&] { no_direct_loads.Get("k"); }), Fault::kBusy);
  EXPECT_EQ(store->load_count, 2);
  UnblockFirstLoad();
}

TEST_F(CacheTest, DirectLoadsAreLimited) {
  backend->is_down = true;
  CachedStore cached_store(cache, store, Mode::kStrong,
                           {.max_direct_loads = 1, .read_timeout = 20ms});
  BlockFirstLoad(cached_store);
  EXPECT_EQ(CatchFault([&] { cached_store.Get("other"); }), Fault::kBusy);
  EXPECT_EQ(UnblockFirstLoad(), "old");
  EXPECT_EQ(cached_store.Get("other"), "old");
  EXPECT_EQ(error_count, 3);

  CachedStore no_direct_loads(cache, store, Mode::kStrong, {.max_direct_loads = 0});
  EXPECT_EQ(CatchFault([&] { no_direct_loads.Get("k"); }), Fault::kUnavailable);
}

TEST_F(CacheTest, AFailedFillDoesNotFailTheRead) {
  store->after_load = [&](int) { backend->is_down = true; };
  EXPECT_EQ(CachedStore(cache, store).Get("k"), "old");
  EXPECT_GT(error_count, 0);
}

TEST_F(CacheTest, AnOversizedRowIsReturnedButNotCached) {
  store->set_row(std::string(kMaxValueBytes + 1, 'x'));
  EXPECT_EQ(CachedStore(cache, store).Get("k").value().size(), kMaxValueBytes + 1);
  EXPECT_TRUE(backend->items().empty());
}

TEST_F(CacheTest, ReadersOfAHotKeyDoNotWaitForItsOneRefresh) {
  std::atomic<bool> may_finish = false;
  store->after_load = [&](int load_number) {
    EXPECT_TRUE(load_number != 2 || WaitUntil([&] { return may_finish.load(); }));
  };
  CachedStore cached_store(cache, store, Mode::kStrong, {.refresh_after = 1e-9});
  CachedStore other_client(cache, store);
  cached_store.Get("k");
  store->set_row("new");
  EXPECT_TRUE(WaitUntil([&] { return cached_store.Get("k") == "old" && store->load_count == 2; }));
  for (int i = 0; i < 100; ++i) EXPECT_EQ(other_client.Get("k"), "old");
  EXPECT_EQ(store->load_count, 2);
  EXPECT_EQ(backend->items().begin()->second.ttl, Policy().lease);
  may_finish = true;
  EXPECT_TRUE(WaitUntil([&] { return cached_store.Get("k") == "new"; }));
  EXPECT_EQ(GetCounter(Counter::kMisses), 1);
}

TEST_F(CacheTest, AWriteInvalidatesARefresh) {
  CachedStore writer(cache, store);
  CachedStore cached_store(cache, store, Mode::kStrong, {.refresh_after = 1e-9});
  store->after_load = [&](int load_number) {
    if (load_number == 2) writer.Put("k", "new");
  };
  EXPECT_TRUE(WaitUntil([&] { return cached_store.Get("k") == "new"; }));
  EXPECT_TRUE(WaitUntil([&] { return GetCounter(Counter::kLateLoads) == 1; }));
  EXPECT_EQ(writer.Get("k"), "new");
}

TEST_F(CacheTest, AStrongWriteCommitsOnlyAfterAConfirmedDrop) {
  backend->loses_replies = true;
  EXPECT_EQ(CatchFault([&] { CachedStore(cache, store).Put("k", "new"); }), Fault::kUnavailable);
  EXPECT_EQ(store->row(), "old");
}

TEST_F(CacheTest, EachAttemptOfAStrongWriteDropsTheEntry) {
  store->may_commit = [&] { return backend->write_count == 3; };
  CachedStore(cache, store, Mode::kStrong, kLongTimeouts).Put("k", "new");
  EXPECT_EQ(GetCounter(Counter::kConflicts), 2);

  store->may_commit = [] { return false; };
  CachedStore short_timeout_store(cache, store, Mode::kStrong, {.write_timeout = 5ms});
  EXPECT_EQ(CatchFault([&] { short_timeout_store.Erase("k"); }), Fault::kBusy);
}

TEST_F(CacheTest, ACommitWithNoReplyHasAnUnknownOutcomeAndStillInvalidates) {
  store->may_commit = []() -> bool { ThrowCacheFailure(Fault::kUnavailable, "no answer"); };
  for (const Mode mode : {Mode::kStrong, Mode::kEventual}) {
    CachedStore cached_store(cache, store, mode);
    cached_store.Get("k");
    EXPECT_EQ(CatchFault([&] { cached_store.Put("k", "new"); }), Fault::kOutcomeUnknown);
    EXPECT_TRUE(backend->items().empty());
  }
}

TEST_F(CacheTest, AnUpdateRetriesAfterAConflictButNotAfterALostReply) {
  const Change append_suffix = [&](const Row& row) {
    if (!row) cache.Put("k", "a");
    return row.value_or("") + "b";
  };
  EXPECT_EQ(cache.Update("k", append_suffix), "ab");
  backend->loses_replies = true;
  EXPECT_EQ(CatchFault([&] { cache.Update("k", append_suffix); }), Fault::kOutcomeUnknown);
  EXPECT_EQ(cache.Get("k"), "abb");
  backend->loses_replies = false;
  EXPECT_EQ(cache.Update("k", [](const Row&) { return Row(); }), std::nullopt);
  EXPECT_TRUE(backend->items().empty());
}

TEST_F(CacheTest, ALockIsReleasedOnlyByItsOwner) {
  const Mutex mutex(cache, "k");
  std::optional<Held> evicted_lock = mutex.TryLock();
  EXPECT_EQ(CatchFault([&] { (void)mutex.Lock(5ms); }), Fault::kBusy);
  backend->Evict();
  {
    Held held = mutex.Lock(1h);
    evicted_lock.reset();
    EXPECT_FALSE(mutex.TryLock());
    const Instant renewal_start = Clock::now();
    EXPECT_TRUE(held.Renew());
    EXPECT_GE(held.valid_until(), renewal_start + 10s);
  }
  EXPECT_TRUE(backend->items().empty());
  EXPECT_EQ(GetCounter(Counter::kLostLocks), 1);
}

TEST_F(CacheTest, ALockIsReleasedIfItsAcquireReplyWasLost) {
  backend->loses_replies = true;
  EXPECT_EQ(CatchFault([&] { (void)Mutex(cache, "k").TryLock(); }), Fault::kUnavailable);
  EXPECT_TRUE(backend->items().empty());
}

TEST_F(CacheTest, AQueueReportsLostJobsAndALostList) {
  using Kind = Popped::Kind;
  JobQueue queue(cache, "q");
  EXPECT_EQ(queue.Pop().kind, Kind::kNewQueue);
  queue.Push("evicted");
  backend->Evict(":job:");
  queue.Push("");
  EXPECT_EQ(queue.Pop(), (Popped{Kind::kLostJob, 1}));
  EXPECT_EQ(queue.Pop(), (Popped{Kind::kJob, 2, ""}));
  EXPECT_EQ(queue.Pop(), Popped{});

  queue.Push("unlisted");
  backend->Evict(":queue:");
  JobQueue new_client(cache, "q");
  EXPECT_EQ(new_client.Pop().kind, Kind::kLostQueue);
  EXPECT_EQ(new_client.Pop().kind, Kind::kEmpty);
  EXPECT_EQ(GetCounter(Counter::kLostJobs), 2);
}

TEST_F(CacheTest, EachUseOfAQueueRenewsItsExistenceMarker) {
  JobQueue queue(cache, "q");
  queue.Pop();
  backend->Evict(":queue_witness:");
  queue.Push("unlisted");
  backend->Evict(":queue:");
  EXPECT_EQ(JobQueue(cache, "q").Pop().kind, Popped::Kind::kLostQueue);
}

TEST_F(CacheTest, AQueueCallTimesOutWhileAnotherThreadIsBlocked) {
  struct BlockingBackend : FakeBackend {
    std::optional<std::string> Get(std::string_view name, Instant deadline) override {
      has_entered_get = true;
      EXPECT_TRUE(WaitUntil([this] { return is_unblocked.load(); }));
      return FakeBackend::Get(name, deadline);
    }
    std::atomic<bool> has_entered_get = false;
    std::atomic<bool> is_unblocked = false;
  };
  const auto blocking_backend = std::make_shared<BlockingBackend>();
  Cache short_timeout_cache(blocking_backend, {.request_timeout = 1ms, .update_timeout = 20ms});
  JobQueue queue(short_timeout_cache, "q");
  auto blocked_pop =
      std::async(std::launch::async, [&] { return CatchFault([&] { queue.Pop(); }); });
  ASSERT_TRUE(WaitUntil([&] { return blocking_backend->has_entered_get.load(); }));
  EXPECT_EQ(CatchFault([&] { queue.Push("job"); }), Fault::kBusy);
  EXPECT_EQ(CatchFault([&] { queue.Pop(); }), Fault::kBusy);
  blocking_backend->is_unblocked = true;
  EXPECT_EQ(blocked_pop.get(), Fault::kUnavailable);
  EXPECT_THAT(blocking_backend->items(), testing::IsEmpty());
}

TEST_F(CacheTest, AFullQueueRejectsAPushAndStoresNothing) {
  JobQueue queue(cache, "q");
  for (size_t i = 0; i < JobQueue::kMaxJobs; ++i) queue.Push("job");
  const size_t item_count = backend->items().size();
  EXPECT_EQ(CatchFault([&] { queue.Push("one more"); }), Fault::kBusy);
  EXPECT_EQ(backend->items().size(), item_count);
}

TEST_F(CacheTest, EntriesBelongToTheAdmittedVersions) {
  VersionedCache versioned_cache(cache, "test", {"model", "index"});
  const auto make_compute = [](const char* value) { return [value] { return Row(value); }; };
  Gate gate;
  EXPECT_THAT(
      CaptureInputError([&] { versioned_cache.Get(gate.Enter(""), "k", make_compute("closed")); }),
      HasSubstr("no version of \"index\""));
  versioned_cache.Warm({{"index", "T2"}, {"model", "M1"}}, "k", make_compute("warm"));

  gate.Apply({.open = true, .versions = {{"index", "T1"}, {"model", "M1"}}});
  const Ticket old_ticket = gate.Enter("");
  EXPECT_EQ(versioned_cache.Get(old_ticket, "k", make_compute("first")), "first");
  gate.Apply({.open = true, .versions = {{"index", "T2"}, {"model", "M1"}}});
  EXPECT_EQ(versioned_cache.Get(gate.Enter("unrelated=U1"), "k", make_compute("cold")), "warm");
  EXPECT_EQ(versioned_cache.Get(old_ticket, "k", make_compute("cold")), "first");
  gate.Apply({.open = true, .versions = {{"index", "T2"}, {"model", "M2"}}});
  EXPECT_EQ(versioned_cache.Get(gate.Enter(""), "k", make_compute("second")), "second");
}

TEST_F(CacheTest, AHotVersionedEntryIsRefreshedWithoutRecomputing) {
  VersionedCache versioned_cache(cache, "test", {"index"}, {.refresh_after = 1e-9});
  int compute_count = 0;
  EXPECT_TRUE(WaitUntil([&] {
    EXPECT_EQ(versioned_cache.Warm({{"index", "T1"}}, "k",
                                   [&] { return std::to_string(++compute_count); }),
              "1");
    return GetCounter(Counter::kRefreshes) > 1;
  }));
}

TEST_F(CacheTest, InvalidSettingsAreRejected) {
  EXPECT_THAT(CaptureInputError([&] { Cache(backend, {.prefix = "a:b"}); }),
              HasSubstr("prefix must be"));
  EXPECT_THAT(CaptureInputError([&] { cache.Put("k", "v", -1s); }), HasSubstr("ttl must be"));
  EXPECT_THAT(CaptureInputError([&] { Mutex(cache, "k", 0s); }), HasSubstr("ttl must be"));
  EXPECT_THAT(
      CaptureInputError([&] { CachedStore(cache, store, Mode::kStrong, {.ttl = 24h * 29}); }),
      HasSubstr("28 days"));
  EXPECT_THAT(
      CaptureInputError([&] { CachedStore(cache, store, Mode::kStrong, {.refresh_after = 0}); }),
      HasSubstr("refresh_after"));
  EXPECT_EQ(backend->write_count, 0);
}

}  // namespace
}  // namespace lockstep::cache::test
