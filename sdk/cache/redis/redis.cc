// Redis can revert to older data by loading a snapshot or promoting a lagging replica. So each
// stored string begins with a tag. A fenced item's tag is the *term* of the server that stored it:
// one process's uninterrupted period as the key's primary. In any other term the item is absent.
#include "sdk/cache/redis/redis.h"

#include "common/artifact/sha256.h"
#include "sdk/cache/redis/slots.h"
#include "sdk/cache/redis/topology.h"

namespace lockstep::cache {
namespace {

using internal::GetInfoField;
using internal::RedisConnection;
using internal::RedisNode;

constexpr std::string_view kFormatPrefix = "L1";
constexpr std::string_view kUnfencedTag = "L1-------------";
constexpr size_t kTagBytes = kUnfencedTag.size();

// A restart breaks the connection and a demotion fails the command, so both are detected at once.
// This interval bounds the other cases: a failover that the server is unaware of, or a demotion
// followed by a promotion.
constexpr Duration kTermCheckInterval{50};

constexpr int kMaxRedirects = 8;

// ARGV: the term, the tag of unfenced items, the expected head or "" for no item, the string to
// store or "" to delete, and its TTL in milliseconds or "0".
constexpr std::string_view kCompareAndWriteScript = R"(
local prefix = redis.call('GETRANGE', KEYS[1], 0, 63)
local tag = prefix:sub(1, #ARGV[1])
local exists = tag == ARGV[1] or tag == ARGV[2]
if ARGV[3] == '' then
  if exists then return 0 end
elseif not exists or prefix:sub(#tag + 1, #tag + #ARGV[3]) ~= ARGV[3] then
  return 0
end
if ARGV[4] == '' then redis.call('DEL', KEYS[1])
elseif ARGV[5] == '0' then redis.call('SET', KEYS[1], ARGV[4])
else redis.call('SET', KEYS[1], ARGV[4], 'PX', ARGV[5]) end
return 1)";

// A pooled connection to the presumed owner of one key's slot, for the commands of one operation.
class NodeSession {
 public:
  NodeSession(internal::Topology& topology, RedisNode& node, int slot, bool is_importing_slot,
              Instant deadline)
      : topology_(topology),
        node_(node),
        slot_(slot),
        is_importing_slot_(is_importing_slot),
        deadline_(deadline),
        connection_(node.pool.Borrow(deadline)) {}

  RedisConnection::Reply RunCommand(RedisConnection::Command command) {
    if (is_importing_slot_) connection_->RunCommand({"ASKING"}, deadline_);
    return connection_->RunCommand(command, deadline_);
  }

  // Terms never recur, so a tag that equals the term after a read also equalled it during the read.
  const std::string& GetTerm() {
    if (!is_importing_slot_) {
      const std::lock_guard lock(node_.mutex);
      const bool is_term_fresh = Clock::now() < node_.term_checked_at + kTermCheckInterval;
      if (is_term_fresh && node_.term == connection_->term) return connection_->term;
    }
    const Instant started_at = Clock::now();
    connection_->term = ReadTerm();
    RedirectIfFailedOver();
    if (!is_importing_slot_) {
      const std::lock_guard lock(node_.mutex);
      node_.term = connection_->term;
      node_.term_checked_at = started_at;
    }
    return connection_->term;
  }

  void RedirectIfFailedOver() {
    if (connection_->is_clustered() && !is_importing_slot_)
      topology_.CheckReplicasForFailover(node_, slot_, deadline_);
  }

  std::string AddTag(const Item& item) {
    return std::string(item.fenced ? GetTerm() : kUnfencedTag).append(item.bytes);
  }

  bool CompareAndWrite(std::string_view cache_key, std::string_view head, const Item* item) {
    // Read once, so that the script compares the tag it stores.
    const std::string term = GetTerm();
    const std::string tagged_bytes =
        item ? std::string(item->fenced ? term : kUnfencedTag).append(item->bytes) : "";
    const std::string ttl_ms = std::to_string(item ? item->ttl.count() : 0);
    return RunCommand({"EVAL", kCompareAndWriteScript, "1", cache_key, term, kUnfencedTag, head,
                       tagged_bytes, ttl_ms})
               .integer == 1;
  }

 private:
  std::string ReadTerm() {
    const std::string info = connection_->RunTextCommand({"INFO", "replication"}, deadline_);
    Sha256 digest;
    digest.Update(connection_->run_id());
    digest.Update(GetInfoField(info, "role"));
    digest.Update(GetInfoField(info, "master_replid"));
    if (connection_->is_clustered()) {
      // A slot that migrates back may have been through a failover on another node. A node's own
      // epoch increases once it owns a slot; until then, the cluster's increases with any failover.
      const std::string cluster_info = connection_->RunTextCommand({"CLUSTER", "INFO"}, deadline_);
      const char* const epoch_field =
          is_importing_slot_ ? "cluster_current_epoch" : "cluster_my_epoch";
      digest.Update(epoch_field);
      digest.Update(GetInfoField(cluster_info, epoch_field));
    }
    return (std::string(kFormatPrefix) + EncodeHex(digest.Finish())).substr(0, kTagBytes);
  }

  internal::Topology& topology_;
  RedisNode& node_;
  const int slot_;
  const bool is_importing_slot_;
  const Instant deadline_;
  const internal::Pool<RedisConnection>::PooledConnection connection_;
};

class RedisBackend : public Backend {
 public:
  RedisBackend(internal::Url url, const BackendOptions& options)
      : topology_(std::move(url), options) {}

  std::optional<std::string> Get(std::string_view cache_key, Instant deadline) override {
    return RunOnOwner(cache_key, deadline, [&](NodeSession& session) -> std::optional<std::string> {
      // Unlike GET, GETEX counts as a write, so a server that has become a replica rejects it.
      std::optional<std::string> stored = session.RunCommand({"GETEX", cache_key}).text;
      if (!stored) return std::nullopt;
      if (!stored->starts_with(kFormatPrefix)) {
        ThrowCacheFailure(Fault::kDamaged, "the string in Redis does not begin with {}",
                          kFormatPrefix);
      }
      if (!stored->starts_with(kUnfencedTag) && !stored->starts_with(session.GetTerm())) {
        return std::nullopt;
      }
      stored->erase(0, kTagBytes);
      return stored;
    });
  }

  void Set(std::string_view cache_key, const Item& item, Instant deadline) override {
    RunOnOwner(cache_key, deadline, [&](NodeSession& session) {
      if (item.ttl == Duration::zero())
        return session.RunCommand({"SET", cache_key, session.AddTag(item)});
      return session.RunCommand(
          {"SET", cache_key, session.AddTag(item), "PX", std::to_string(item.ttl.count())});
    });
  }

  void Drop(std::string_view cache_key, Instant deadline) override {
    RunOnOwner(cache_key, deadline, [&](NodeSession& session) {
      session.RunCommand({"DEL", cache_key});
      // A DEL that reached only a former primary would leave the new one stale for a whole TTL.
      session.RedirectIfFailedOver();
    });
  }

  bool Add(std::string_view cache_key, const Item& item, Instant deadline) override {
    return RunOnOwner(cache_key, deadline, [&](NodeSession& session) {
      if (item.fenced || item.ttl == Duration::zero())
        return session.CompareAndWrite(cache_key, "", &item);
      const std::string ttl_ms = std::to_string(item.ttl.count());
      return session.RunCommand({"SET", cache_key, session.AddTag(item), "NX", "PX", ttl_ms})
          .text.has_value();
    });
  }

  bool Swap(std::string_view cache_key, std::string_view head, const Item& item,
            Instant deadline) override {
    return RunOnOwner(cache_key, deadline, [&](NodeSession& session) {
      return session.CompareAndWrite(cache_key, head, &item);
    });
  }

  bool Release(std::string_view cache_key, std::string_view head, Instant deadline) override {
    return RunOnOwner(cache_key, deadline, [&](NodeSession& session) {
      return session.CompareAndWrite(cache_key, head, nullptr);
    });
  }

 private:
  // Runs `action` on the owner of `cache_key`, following redirects. Retries only if the previous
  // attempt had no effect on the current primary.
  template <typename Action>
  std::invoke_result_t<Action, NodeSession&> RunOnOwner(std::string_view cache_key,
                                                        Instant deadline, Action action) {
    const int slot = internal::ComputeHashSlot(cache_key);
    RedisNode* node = &topology_.GetSlotOwner(slot, deadline);
    bool is_importing_slot = false;
    bool has_reconnected = false;
    for (int redirect_count = 0; redirect_count <= kMaxRedirects; ++redirect_count) {
      bool is_connected = false;
      try {
        NodeSession session(topology_, *node, slot, is_importing_slot, deadline);
        is_connected = true;
        return action(session);
      } catch (const internal::Redirect& redirect) {
        node = &topology_.GetNode(redirect.target);
        is_importing_slot = redirect.is_ask;
        if (!is_importing_slot) topology_.RefreshSlotMap(node, deadline);
      } catch (const internal::ReadOnlyReplicaFailure&) {
        // After a failover, DNS or a proxy directs new connections to the new primary.
        node->pool.DiscardConnections();
        if (std::exchange(has_reconnected, true)) throw;
      } catch (const Failure&) {
        topology_.RefreshSlotMap(nullptr, deadline);
        RedisNode* const owner = &topology_.GetSlotOwner(slot, deadline);
        if (is_connected || is_importing_slot || owner == node) throw;
        node = owner;
      }
    }
    ThrowCacheFailure(Fault::kUnavailable, "too many redirects between Redis nodes for slot {}",
                      slot);
  }

  internal::Topology topology_;
};

}  // namespace

std::shared_ptr<Backend> OpenRedis(const std::string& url, const BackendOptions& options) {
  internal::Url parsed_url = internal::ParseUrl(url, 6379);
  if (parsed_url.path.find_first_not_of("0123456789") != std::string::npos) {
    ThrowInvalidInput("the path of a Redis URL must be the number of a database");
  }
  if (!parsed_url.user.empty() && parsed_url.password.empty()) {
    ThrowInvalidInput(
        "a Redis URL with a user needs a password; for a password alone write redis://:PASSWORD@");
  }
  return std::make_shared<RedisBackend>(std::move(parsed_url), options);
}

}  // namespace lockstep::cache
