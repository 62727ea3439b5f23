#include "coordinator/lock/lock_rules.h"

#include <algorithm>
#include <limits>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/storage/lock_owners.h"

namespace lockstep {
namespace {

const char* GetLockKindName(zk::LockKind kind) {
  return kind == zk::LockKind::kExclusive ? "exclusive" : "sequential";
}

LockOptions ResolveServiceLockOptions(const LockSnapshot& snapshot, const LockRequest& request) {
  LockOptions options{std::numeric_limits<int>::max()};
  for (const ServiceUsage& usage : snapshot.usages) {
    if (!usage.spec.services.contains(snapshot.name)) {
      ThrowInvalidInput("{} has shards, each with a lock of its own; name one of {}", snapshot.name,
                        FormatTruncatedList(ListShards(usage.spec, snapshot.name)));
    }
    if (usage.spec.exclusive_lock) options.kind = zk::LockKind::kExclusive;
    options.permits =
        std::min(options.permits,
                 usage.spec.services.at(snapshot.name).max_parallel.Resolve(usage.node_count));
  }
  if (request.permits.value_or(options.permits) != options.permits) {
    ThrowInvalidInput("{} is a service whose max_parallel is {}; leave out --permits",
                      snapshot.name, options.permits);
  }
  if (request.kind.value_or(options.kind) != options.kind) {
    ThrowInvalidInput("{} is a service whose lock is {}; leave out --kind", snapshot.name,
                      GetLockKindName(options.kind));
  }
  return options;
}

}  // namespace

zk::LockKind ParseLockKind(const std::string& text) {
  std::vector<std::string> known;
  for (const zk::LockKind kind : {zk::LockKind::kSequential, zk::LockKind::kExclusive}) {
    if (text == known.emplace_back(GetLockKindName(kind))) return kind;
  }
  ThrowInvalidInput("{}", DescribeUnknownName("kind", text, known));
}

LockOptions ResolveLockOptions(const LockSnapshot& snapshot, const LockRequest& request,
                               const std::string& owner) {
  if (!snapshot.usages.empty()) return ResolveServiceLockOptions(snapshot, request);
  const LockOptions options{request.permits.value_or(1),
                            request.kind.value_or(zk::LockKind::kSequential)};
  if (options.kind == zk::LockKind::kExclusive && options.permits != 1) {
    ThrowInvalidInput("an exclusive lock has one permit; for more, use --kind sequential");
  }
  for (const std::string& name : GetContendersAhead(snapshot, owner)) {
    const int permits = ParsePermitCount(name).value_or(options.permits);
    if (permits != options.permits) {
      ThrowInvalidInput("{} is in use with --permits {}, not {}; all its users must agree",
                        snapshot.name, permits, options.permits);
    }
  }
  return options;
}

std::vector<std::string> GetContendersAhead(const LockSnapshot& snapshot,
                                            const std::string& owner) {
  return {snapshot.queue.begin(), std::ranges::find(snapshot.queue, owner, zk::GetContenderOwner)};
}

}  // namespace lockstep
