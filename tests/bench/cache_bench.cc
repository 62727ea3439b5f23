// Runs one round of a benchmark of the cache library against a baseline, for cache_cost.py.
//
//   cache_bench hits URL SECONDS KEY  prints the GETs per second of a raw client, then those of
//                                     the library
//   cache_bench waiters URL SECONDS   prints a line for NaiveCachedStore and one for the library,
//                                     with the milliseconds from each load to each waiter's result
#include <fmt/format.h>
#include <hiredis.h>
#include <libmemcached/memcached.h>

#include <atomic>
#include <barrier>
#include <deque>
#include <mutex>
#include <thread>

#include "common/runtime/program.h"
#include "sdk/cache/cached_store.h"
#include "sdk/cache/net/url.h"
#include "sdk/cache/open.h"
#include "tests/integration/cache/naive_recipes.h"

namespace lockstep::cache {
namespace {

using namespace std::chrono_literals;
using Seconds = std::chrono::duration<double>;

constexpr size_t kValueBytes = 100;
constexpr int kClientCount = 10;
constexpr int kThreadsPerClient = 10;

// Takes 20 ms to load any row.
class SlowStore : public Store {
 public:
  [[nodiscard]] std::string name() const override { return "bench"; }

  Loaded Load(std::string_view, Mode, Instant) override {
    std::this_thread::sleep_for(20ms);
    ++load_count;
    loader_thread = std::this_thread::get_id();
    load_end_time = Clock::now();
    return {std::string(kValueBytes, 'x')};
  }

  std::unique_ptr<PreparedWrite> Prepare(std::string_view, const Edit&, Instant) override {
    ThrowFailure("the benchmark only reads");
  }

  std::atomic<int> load_count = 0;
  std::atomic<std::thread::id> loader_thread;
  std::atomic<Instant> load_end_time;
};

// Stores a value with hiredis or libmemcached. The returned function GETs it and returns its size.
std::function<size_t()> MakeRawClient(const std::string& url, const std::string& key) {
  const internal::Address address = internal::ParseUrl(url, 0).address;
  const std::string value(kValueBytes, 'x');
  if (url.starts_with("redis")) {
    const std::shared_ptr<redisContext> client(redisConnect(address.host.c_str(), address.port),
                                               redisFree);
    freeReplyObject(redisCommand(client.get(), "SET %s %s", key.c_str(), value.c_str()));
    return [client, key] {
      auto* reply = static_cast<redisReply*>(redisCommand(client.get(), "GET %s", key.c_str()));
      const size_t size = reply && reply->type == REDIS_REPLY_STRING ? reply->len : 0;
      freeReplyObject(reply);
      return size;
    };
  }
  const std::shared_ptr<memcached_st> client(memcached_create(nullptr), memcached_free);
  memcached_behavior_set(client.get(), MEMCACHED_BEHAVIOR_TCP_NODELAY, 1);
  memcached_server_add(client.get(), address.host.c_str(), address.port);
  memcached_set(client.get(), key.data(), key.size(), value.data(), value.size(), 0, 0);
  return [client, key] {
    size_t size = 0;
    memcached_return_t status{};
    std::free(memcached_get(client.get(), key.data(), key.size(), &size, nullptr, &status));
    return size;
  };
}

void MeasureHits(const std::string& url, Seconds duration, const std::string& key) {
  Cache cache(OpenBackend(url));
  const auto store = std::make_shared<SlowStore>();
  CachedStore cached_store(cache, store);
  cached_store.Get(key);
  const std::array<std::function<size_t()>, 2> get_functions = {
      MakeRawClient(url, key), [&] { return cached_store.Get(key).value().size(); }};

  // The clients alternate in short batches, so that both run under the same load. The library's
  // periodic check for a Redis failover also falls due during the raw client's batch, so it runs
  // twice as often as usual.
  constexpr int kGetsPerBatch = 200;
  std::array<Seconds, 2> elapsed{};
  double get_count = 0;
  for (; elapsed[0] + elapsed[1] < duration; get_count += kGetsPerBatch) {
    for (size_t i = 0; i < get_functions.size(); ++i) {
      const Instant started_at = Clock::now();
      for (int get_index = 0; get_index < kGetsPerBatch; ++get_index) {
        if (get_functions[i]() != kValueBytes) ThrowFailure("a GET gave no value");
      }
      elapsed[i] += Clock::now() - started_at;
    }
  }
  fmt::print("{}\n{}\n", get_count / elapsed[0].count(), get_count / elapsed[1].count());
}

// Starts all readers together on each of `key_count` cold keys, and prints the milliseconds from
// the end of each load to each waiter's result.
void PrintWaiterLatencies(
    SlowStore& store, int key_count,
    const std::function<void(int client_index, const std::string& key)>& read) {
  const std::string key_prefix = GenerateRandomId();
  std::barrier start_barrier(kClientCount * kThreadsPerClient);
  std::mutex mutex;
  std::vector<double> latencies_ms;
  const auto read_all_keys = [&](int client_index) {
    for (int key_index = 0; key_index < key_count; ++key_index) {
      start_barrier.arrive_and_wait();
      read(client_index, key_prefix + std::to_string(key_index));
      const Seconds latency = Clock::now() - store.load_end_time.load();
      const std::lock_guard lock(mutex);
      if (store.loader_thread != std::this_thread::get_id())
        latencies_ms.push_back(1000 * latency.count());
    }
  };
  store.load_count = 0;
  std::vector<std::jthread> threads(kClientCount * kThreadsPerClient);
  for (size_t i = 0; i < threads.size(); ++i)
    threads[i] = std::jthread(read_all_keys, i % kClientCount);
  threads.clear();
  if (store.load_count != key_count)
    ThrowFailure("{} keys took {} loads", key_count, store.load_count.load());
  fmt::print("{:.3f}\n", fmt::join(latencies_ms, " "));
}

// Clients share nothing but the server, as separate processes would.
void MeasureWaiters(const std::string& url, int duration_seconds) {
  const auto store = std::make_shared<SlowStore>();
  std::deque<Cache> caches;
  std::deque<CachedStore> cached_stores;
  for (int i = 0; i < kClientCount; ++i)
    cached_stores.emplace_back(caches.emplace_back(OpenBackend(url)), store);
  PrintWaiterLatencies(*store, 8 * duration_seconds, [&](int client_index, const std::string& key) {
    test::NaiveCachedStore(caches[client_index], *store, 3s, 100ms).Get(key);
  });
  PrintWaiterLatencies(
      *store, 50 * duration_seconds,
      [&](int client_index, const std::string& key) { cached_stores[client_index].Get(key); });
}

}  // namespace
}  // namespace lockstep::cache

int main(int argc, char** argv) {
  return lockstep::RunProgram("cache_bench", [&] {
    const std::vector<std::string> arguments(argv + 1, argv + argc);
    const int seconds = std::stoi(arguments.at(2));
    if (arguments[0] == "hits") {
      lockstep::cache::MeasureHits(arguments[1], std::chrono::seconds(seconds), arguments.at(3));
    } else {
      lockstep::cache::MeasureWaiters(arguments[1], seconds);
    }
    return lockstep::ExitCode::kSuccess;
  });
}
