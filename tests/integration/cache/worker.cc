// One client process of the cache library, which worker.py drives. Its argument is a JSON object of
// settings. It reads one JSON array per line, [COMMAND, ARGUMENT...], and answers each with a line
// of {"result": ...} or {"error": ..., "fault": ...}. Keys and values are bytes, as Latin-1.
#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <boost/locale/encoding_utf.hpp>
#include <future>
#include <iostream>
#include <nlohmann/json.hpp>
#include <random>

#include "common/base/files.h"
#include "sdk/cache/cached_store.h"
#include "sdk/cache/job_queue.h"
#include "sdk/cache/open.h"
#include "sdk/cache/versioned_cache.h"
#include "sdk/routing/agent_link.h"
#include "tests/integration/cache/breakpoints.h"
#include "tests/integration/cache/naive_recipes.h"

namespace lockstep::cache::test {
namespace {

using Json = nlohmann::json;
using namespace std::chrono_literals;

constexpr Duration kDefaultTimeout = 2min;

std::string DecodeLatin1(const Json& text) {
  std::string bytes;
  for (const char32_t code_point :
       boost::locale::conv::utf_to_utf<char32_t>(text.get<std::string>())) {
    bytes.push_back(static_cast<char>(code_point));
  }
  return bytes;
}

Json EncodeLatin1(const Row& row) {
  if (!row) return nullptr;
  std::u32string code_points;
  for (const unsigned char byte : *row) code_points.push_back(byte);
  return boost::locale::conv::utf_to_utf<char>(code_points);
}

Row Increment(const Row& row) { return std::to_string(std::stoll(row.value_or("0")) + 1); }

// The same clock as Python's time.monotonic_ns().
int64_t GetMonotonicNanoseconds() {
  return std::chrono::nanoseconds(Clock::now().time_since_epoch()).count();
}

class Worker {
 public:
  explicit Worker(Json settings)
      : settings_(std::move(settings)),
        cache_(OpenBackend(settings_.at("cache")),
               {.prefix = settings_.value("prefix", "lockstep"),
                .request_timeout = ReadDuration("request_timeout"),
                .update_timeout = kDefaultTimeout}),
        versioned_cache_(cache_, "test", {"index"}, ReadPolicy()),
        job_queue_(cache_, "jobs") {
    if (settings_.contains("data_dir"))
      agent_link_.emplace(settings_["data_dir"].get<std::string>());
    if (!settings_.contains("store")) return;
    store_ = std::make_shared<BreakpointStore>(OpenStore(
        settings_["store"],
        {.table = settings_.value("table", "lockstep_rows"),
         .create_table = settings_.value("create_table", true),
         .stall_timeout = std::chrono::ceil<std::chrono::seconds>(ReadDuration("stall_timeout")),
         .silence_timeout = ReadDuration("silence_timeout")}));
    const bool is_eventual = settings_.value("mode", "strong") == "eventual";
    cached_store_.emplace(cache_, store_, is_eventual ? Mode::kEventual : Mode::kStrong,
                          ReadPolicy());
  }

  Json HandleRequest(const Json& request) {
    constexpr std::array kFaultNames = {"unavailable", "busy", "outcome unknown", "damaged"};
    try {
      return {{"result", ExecuteCommand(request)}};
    } catch (const Failure& failure) {
      return {{"error", failure.what()},
              {"fault", kFaultNames.at(static_cast<int>(failure.fault()))}};
    } catch (const Error& error) {
      return {{"error", error.what()}, {"fault", "refused"}};
    }
  }

 private:
  // Reads a setting in seconds. The default is long enough not to expire on a busy machine.
  [[nodiscard]] Duration ReadDuration(const char* name,
                                      Duration default_value = kDefaultTimeout) const {
    if (!settings_.contains(name)) return default_value;
    return std::chrono::ceil<Duration>(std::chrono::duration<double>(settings_[name]));
  }

  [[nodiscard]] Policy ReadPolicy() const {
    return {.ttl = ReadDuration("ttl", 1h),
            .absent_ttl = ReadDuration("ttl", 1h),
            .refresh_after = settings_.value("refresh_after", 0.8),
            .lease = ReadDuration("lease"),
            .wait = ReadDuration("wait"),
            .max_tries = 100'000,
            .max_direct_loads = settings_.value("max_direct_loads", size_t{4}),
            .read_timeout = ReadDuration("read_timeout"),
            .write_timeout = ReadDuration("write_timeout")};
  }

  Json ExecuteCommand(const Json& request) {
    const std::string command = request.at(0);
    const auto get_argument = [&](size_t index) { return DecodeLatin1(request.at(index)); };
    if (command == "get" || command == "put" || command == "erase" || command == "incr") {
      return cached_store_ ? ExecuteRowCommand(*cached_store_, request)
                           : ExecuteRowCommand(cache_, request);
    }
    if (command == "counters") return cache_.counters().ByName();
    if (command == "count") return IncrementCounter(request.at(1), request.at(2));
    if (command == "churn") return RunRandomWorkload(request.at(1), request.at(2));
    if (command == "last_hit") return MeasureLastHitTime(get_argument(1));
    if (command == "follow") return ServeUntilVersion(get_argument(1), request.at(2));
    if (command == "push") return job_queue_.Push(get_argument(1));
    if (command == "pop") return PopJob();
    if (command == "try_lock") return TryLock(get_argument(1), Duration(request.at(2)));
    if (command == "renew") return held_lock_.value().Renew();
    if (command == "unlock") return held_lock_.value().Unlock();
    if (command == "is_hit") return GetBreakpoint(request.at(1)).is_hit();
    if (command == "join") return JoinSpawnedRequests();
    if (command == "spawn") {
      for (int i = 0; i < request.at(1); ++i) {
        spawned_responses_.push_back(
            std::async(std::launch::async, &Worker::HandleRequest, this, request.at(2)));
      }
    } else if (command == "arm") {
      GetBreakpoint(request.at(1)).Arm();
    } else if (command == "open") {
      GetBreakpoint(request.at(1)).Release();
    } else {
      throw std::invalid_argument("unknown command " + command);
    }
    return nullptr;
  }

  template <typename CacheOrStore>
  static Json ExecuteRowCommand(CacheOrStore& cache_or_store, const Json& request) {
    const std::string key = DecodeLatin1(request.at(1));
    if (request[0] == "get") return EncodeLatin1(cache_or_store.Get(key));
    if (request[0] == "incr") return EncodeLatin1(cache_or_store.Update(key, Increment));
    request[0] == "put" ? cache_or_store.Put(key, DecodeLatin1(request.at(2)))
                        : cache_or_store.Erase(key);
    return nullptr;
  }

  Breakpoint& GetBreakpoint(const std::string& name) {
    if (name == "after_load") return store_->after_load;
    return name == "before_prepare" ? store_->before_prepare : store_->before_commit;
  }

  Json JoinSpawnedRequests() {
    Json responses = Json::array();
    for (std::future<Json>& response : std::exchange(spawned_responses_, {}))
      responses.push_back(response.get());
    return responses;
  }

  bool TryLock(const std::string& key, Duration ttl) {
    std::optional<Held> held_lock = Mutex(cache_, key, ttl).TryLock();
    if (held_lock) held_lock_.emplace(std::move(*held_lock));
    return held_lock.has_value();
  }

  Json PopJob() {
    constexpr std::array kKindNames = {"empty", "job", "lost job", "lost queue", "new queue"};
    const Popped popped = job_queue_.Pop();
    return {kKindNames.at(static_cast<int>(popped.kind)), popped.number, EncodeLatin1(popped.job)};
  }

  Json IncrementCounter(const std::string& method, int count) {
    const Mutex mutex(cache_, "counter", kDefaultTimeout);
    const auto increment_unlocked = [&] {
      cache_.Put("counter", *Increment(cache_.Get("counter")));
    };
    const int64_t start_time = GetMonotonicNanoseconds();
    for (int i = 0; i < count; ++i) {
      if (method == "update") {
        cache_.Update("counter", Increment);
      } else if (method == "mutex") {
        const Held held_lock = mutex.Lock(kDefaultTimeout);
        increment_unlocked();
      } else {
        RunWithGetSetVerifyMutex(cache_, "owner", increment_unlocked);
      }
    }
    return {start_time, GetMonotonicNanoseconds()};
  }

  // Reads and increments keys forever, and appends "KEY read|write START_TIME END_TIME VALUE" to
  // the journal for each operation that succeeds. Writes are rare, so that a stale entry lasts long
  // enough to be read.
  [[noreturn]] Json RunRandomWorkload(const std::string& journal_path,
                                      const std::vector<std::string>& keys) {
    const Fd journal = OpenFile(journal_path, O_WRONLY | O_APPEND | O_CREAT);
    NaiveCachedStore naive_store(cache_, *store_, ReadDuration("lease"), 5ms);
    std::mt19937 random(settings_.value("seed", 0) * 100 + workload_count_++);
    for (;; std::this_thread::sleep_for(1ms)) {
      const std::string& key = keys[random() % keys.size()];
      const bool is_write = settings_.value("writes", true) && random() % 25 == 0;
      const auto run_operation = [&](auto& cache_or_store) {
        return is_write ? cache_or_store.Update(key, Increment) : cache_or_store.Get(key);
      };
      try {
        const int64_t start_time = GetMonotonicNanoseconds();
        const Row row = settings_.value("mode", "") == "textbook" ? run_operation(naive_store)
                                                                  : run_operation(*cached_store_);
        WriteAll(journal, journal_path,
                 fmt::format("{} {} {} {} {}\n", key, is_write ? "write" : "read", start_time,
                             GetMonotonicNanoseconds(), row.value_or("0")));
      } catch (const Failure&) {
        // A failed request has no consistency guarantee, so it is not recorded.
      }
    }
  }

  // Caches a key and reads it until it has to be computed again. Returns when the last hit began.
  int64_t MeasureLastHitTime(const std::string& key) {
    int compute_count = 0;
    for (int64_t last_hit_time = 0;;) {
      const int64_t start_time = GetMonotonicNanoseconds();
      versioned_cache_.Warm({{"index", "v1"}}, key,
                            [&] { return std::to_string(++compute_count); });
      if (compute_count > 1) return last_hit_time;
      last_hit_time = start_time;
    }
  }

  // Serves requests through the gate until it admits one on `version`. Returns each version that
  // was admitted, with the answers that were given on it.
  Json ServeUntilVersion(const std::string& key, const std::string& version) {
    const fs::path data_path =
        fs::path(settings_["data_dir"].get<std::string>()) / "index/current/data";
    const auto compute = [&]() -> Row {
      const Row row = store_->Load(key, Mode::kStrong, Clock::now() + kDefaultTimeout).row;
      return row.value() + " from " + ReadFile(data_path, 100);
    };
    std::map<std::string, std::set<std::string>> answers_by_version;
    for (;; std::this_thread::sleep_for(200ms)) {
      const Ticket ticket = agent_link_->gate().Enter("");
      if (!ticket) continue;
      answers_by_version[std::string(ticket.version("index"))].insert(
          *versioned_cache_.Get(ticket, key, compute));
      if (ticket.version("index") == version) return answers_by_version;
    }
  }

  const Json settings_;
  Cache cache_;
  VersionedCache versioned_cache_;
  JobQueue job_queue_;
  std::optional<AgentLink> agent_link_;
  std::shared_ptr<BreakpointStore> store_;
  std::optional<CachedStore> cached_store_;
  std::optional<Held> held_lock_;
  std::atomic<int> workload_count_ = 0;
  std::vector<std::future<Json>> spawned_responses_;
};

}  // namespace
}  // namespace lockstep::cache::test

int main(int /*argc*/, char** argv) {
  using nlohmann::json;
  lockstep::cache::test::Worker worker(json::parse(argv[1]));
  for (std::string line; std::getline(std::cin, line);) {
    std::cout << worker.HandleRequest(json::parse(line)) << std::endl;
  }
  ::_exit(0);  // Some commands never end.
}
