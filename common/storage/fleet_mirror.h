// Owns a zk::Mirror and keeps its records decoded as a Fleet. Not thread-safe: use it on the
// client's loop thread.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "common/model/route_codec.h"
#include "common/zookeeper/mirror.h"

namespace lockstep {

class FleetMirror {
 public:
  FleetMirror(zk::Client& client, Task on_synchronized);

  // Contains only subscribed znodes. A record that cannot be decoded is listed in its dataset's
  // `corrupt_znodes` and otherwise counts as missing, except that routes keep their last value.
  [[nodiscard]] const Fleet& fleet() const { return fleet_; }

  // Returns an empty dataset without a spec if `name` is unknown.
  [[nodiscard]] const Dataset& dataset(const std::string& name) const;

  [[nodiscard]] const RouteCodec& GetRoutes(const std::string& dataset,
                                            const std::string& service) const;

  // Returns the other datasets that share a service with dataset `name`, which must have a spec.
  [[nodiscard]] std::set<std::string> ListOverlappingDatasets(const std::string& name) const;

  // Includes the lock contenders if the services' lock queues are subscribed to.
  [[nodiscard]] OverlappingDatasets GetOverlappingDatasets(const std::string& name) const;

  // Returns each dataset whose znodes or GetOverlappingDatasets() may have changed since the last
  // call. After a reconnection, that is every dataset. A name may be missing from fleet().
  [[nodiscard]] std::set<std::string> TakeChangedDatasets();

  // Decodes on demand, so that a corrupt history stops no rollout. Throws if it is corrupt.
  [[nodiscard]] History DecodeHistory(const std::string& name) const;

  // Called whenever the route to `node` may have changed, possibly before other changes arrive.
  using RouteListener = std::function<void(const std::string& service, const std::string& node)>;
  void SetRouteListener(RouteListener listener) { on_route_change_ = std::move(listener); }

  zk::Mirror& znodes() { return znodes_; }
  [[nodiscard]] const zk::Mirror& znodes() const { return znodes_; }

  // Returns the data of a plain-text znode, or "" if it is missing.
  [[nodiscard]] std::string GetText(const std::string& path) const;

  // Returns an operation that creates or sets the znode, and fails if the mirror is out of date.
  [[nodiscard]] zk::Op MakePutOp(const std::string& path, std::string data) const;

 private:
  void OnChange(const std::string& path, const zk::Znode* node);
  void ReadRoutes(const std::string& dataset, const std::string& service, const std::string& page,
                  const zk::Znode* node);
  void RecordUnreadableZnodes();
  void MarkChanged(const std::string& path);
  void ReadSpec(const std::string& name, const zk::Znode* node);

  std::map<std::string, std::set<std::string>> datasets_by_service_;  // According to the specs.
  std::set<std::string> changed_datasets_;
  std::set<std::string> changed_services_;  // Their lock queue or set of datasets has changed.
  // Paths that are in `corrupt_znodes` because read permission was denied.
  std::vector<std::string> unreadable_;
  RouteListener on_route_change_ = [](const std::string& /*service*/, const std::string& /*node*/) {
  };
  Fleet fleet_;
  std::map<std::string, std::map<std::string, RouteCodec>> routes_;  // By dataset and service.
  zk::Mirror znodes_;
};

}  // namespace lockstep
