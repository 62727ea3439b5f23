#include "sdk/cache/memcached/memcached.h"

#include <algorithm>

#include "common/artifact/sha256.h"
#include "sdk/cache/memcached/connection.h"
#include "sdk/cache/net/pool.h"
#include "sdk/cache/net/url.h"

namespace lockstep::cache {
namespace {

using Connection = internal::MemcachedConnection;

// A `cache_key` that is not a valid memcached key is replaced by "#" and its SHA-256 digest.
std::string EncodeKey(std::string_view cache_key) {
  const auto is_visible_ascii = [](char character) { return character > ' ' && character <= '~'; };
  if (cache_key.size() <= 250 && !cache_key.starts_with('#') &&
      std::ranges::all_of(cache_key, is_visible_ascii)) {
    return std::string(cache_key);
  }
  Sha256 digest;
  digest.Update(cache_key);
  return "#" + EncodeHex(digest.Finish());
}

// The server's clock counts whole seconds and is updated once a second, so it may lag by 2 s.
int64_t ToTtlSeconds(Duration ttl) {
  return ttl == Duration::zero() ? 0 : std::chrono::ceil<std::chrono::seconds>(ttl).count() + 2;
}

Connection::Reply FetchItem(Connection& connection, const std::string& encoded_key,
                            Instant deadline) {
  Connection::Reply reply =
      connection.SendRequest("mg " + encoded_key + " v c\r\n", "VA EN", deadline);
  if (reply.code == "VA") connection.CacheCas(reply.value, reply.cas);
  return reply;
}

bool StoreItem(Connection& connection, const std::string& encoded_key, const Item& item,
               std::string_view condition_flag, Instant deadline) {
  const std::string request =
      fmt::format("ms {} {} T{} c{}\r\n{}\r\n", encoded_key, item.bytes.size(),
                  ToTtlSeconds(item.ttl), condition_flag, item.bytes);
  const Connection::Reply reply =
      connection.SendRequest(request, condition_flag.empty() ? "HD" : "HD NS EX NF", deadline);
  if (reply.code == "HD") connection.CacheCas(item.bytes, reply.cas);
  return reply.code == "HD";
}

bool DeleteItem(Connection& connection, const std::string& encoded_key,
                std::string_view condition_flag, Instant deadline) {
  const std::string request = fmt::format("md {}{}\r\n", encoded_key, condition_flag);
  return connection.SendRequest(request, condition_flag.empty() ? "HD NF" : "HD NF EX", deadline)
             .code == "HD";
}

// If the item begins with `head`, runs `write` conditionally on that item's CAS number.
template <typename Write>
bool WriteIfHeadMatches(Connection& connection, const std::string& encoded_key,
                        std::string_view head, Instant deadline, Write write) {
  const auto write_with_cas = [&](uint64_t cas) { return write(fmt::format(" C{}", cas)); };
  if (const std::optional<uint64_t> cas = connection.FindCachedCas(head);
      cas && write_with_cas(*cas)) {
    return true;
  }
  // A lock that was renewed on another connection has the same head and a new CAS number.
  const Connection::Reply current = FetchItem(connection, encoded_key, deadline);
  return current.value.starts_with(head) && write_with_cas(current.cas);
}

// memcached has no snapshots or replicas, so every item is fenced.
class MemcachedBackend : public Backend {
 public:
  MemcachedBackend(const internal::Address& address, const BackendOptions& options)
      : pool_("memcached at " + address.ToString(), options.max_connections,
              [address](Instant connect_deadline) {
                return std::make_unique<Connection>(address, connect_deadline);
              }) {}

  std::optional<std::string> Get(std::string_view cache_key, Instant deadline) override {
    Connection::Reply reply = FetchItem(*pool_.Borrow(deadline), EncodeKey(cache_key), deadline);
    if (reply.code == "EN") return std::nullopt;
    return std::move(reply.value);
  }

  void Set(std::string_view cache_key, const Item& item, Instant deadline) override {
    StoreItem(*pool_.Borrow(deadline), EncodeKey(cache_key), item, "", deadline);
  }

  void Drop(std::string_view cache_key, Instant deadline) override {
    DeleteItem(*pool_.Borrow(deadline), EncodeKey(cache_key), "", deadline);
  }

  bool Add(std::string_view cache_key, const Item& item, Instant deadline) override {
    return StoreItem(*pool_.Borrow(deadline), EncodeKey(cache_key), item, " ME", deadline);
  }

  bool Swap(std::string_view cache_key, std::string_view head, const Item& item,
            Instant deadline) override {
    const auto connection = pool_.Borrow(deadline);
    const std::string encoded_key = EncodeKey(cache_key);
    return WriteIfHeadMatches(
        *connection, encoded_key, head, deadline, [&](std::string_view condition_flag) {
          return StoreItem(*connection, encoded_key, item, condition_flag, deadline);
        });
  }

  bool Release(std::string_view cache_key, std::string_view head, Instant deadline) override {
    const auto connection = pool_.Borrow(deadline);
    const std::string encoded_key = EncodeKey(cache_key);
    return WriteIfHeadMatches(
        *connection, encoded_key, head, deadline, [&](std::string_view condition_flag) {
          return DeleteItem(*connection, encoded_key, condition_flag, deadline);
        });
  }

 private:
  internal::Pool<Connection> pool_;
};

}  // namespace

std::shared_ptr<Backend> OpenMemcached(const std::string& url, const BackendOptions& options) {
  const internal::Url parsed_url = internal::ParseUrl(url, 11211);
  if (!(parsed_url.user + parsed_url.password + parsed_url.path).empty() ||
      !parsed_url.seeds.empty()) {
    ThrowInvalidInput("a memcached URL has only a host and a port");
  }
  return std::make_shared<MemcachedBackend>(parsed_url.address, options);
}

}  // namespace lockstep::cache
