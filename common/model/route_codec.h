// The encoding of a service's routes in znodes. Pure.
//
// The pages list the nodes. During a rollout their versions and states change constantly, so the
// overlay in RoutesHeader overrides them with a short run-length encoded string for each page. A
// wave of swaps then costs a caller one small read, however many pages it affects.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/model/routes.h"

namespace lockstep {

// Hashes `name`, so that a change to one node rewrites one page.
int GetPageIndex(std::string_view name, int page_count);

// Throws unless each string in `page_states` consists of counts and valid `state_table` letters.
void CheckPageStates(const RouteOverlay& overlay);

struct RouteWrites {
  std::map<std::string, std::optional<RoutePage>> pages;  // By name. nullopt deletes the page.
  RouteOverlay overlay;
};

// The routes of one service, as far as their znodes have been read.
class RouteCodec {
 public:
  // Called with each node whose route may have changed.
  using Listener = std::function<void(const std::string& node)>;

  // Returns the pages that `header` no longer overrides. The caller must read them again.
  std::vector<std::string> ApplyHeader(const RoutesHeader& header, const Listener& on_change);

  // `page` is nullopt if its znode is missing.
  void ApplyPage(const std::string& name, std::optional<RoutePage> page, const Listener& on_change);

  // With the overlay applied.
  [[nodiscard]] const std::map<std::string, RoutePage>& pages() const { return pages_; }
  [[nodiscard]] const RouteOverlay& overlay() const { return overlay_; }
  [[nodiscard]] const Paging& paging() const { return paging_; }

  // Returns null if no page lists `node`.
  [[nodiscard]] const RouteEntry* FindRoute(const std::string& node) const;

  // Returns the writes that store `routes`. Requires that every page has been read. Unless
  // `rollout_active`, all states are written to the pages and the overlay is empty.
  [[nodiscard]] RouteWrites PlanWrites(const RouteTable& routes, Paging paging,
                                       bool rollout_active) const;

 private:
  std::map<std::string, RoutePage> pages_;
  RouteOverlay overlay_;
  Paging paging_;
};

}  // namespace lockstep
