// Selects the route pages of a large callee that a caller subscribes to. Pure.
//
// If every caller knew every callee, a rollout's traffic would grow with the square of the fleet.
#pragma once

#include <algorithm>
#include <set>
#include <string>

#include "common/model/route_codec.h"

namespace lockstep {

struct RouteCaller {
  std::string id;                  // Hashed to select its first page.
  std::set<std::string> versions;  // The versions on which it has, or may soon have, requests.
  // True for a gateway, which has requests on every version, and for a node with several datasets,
  // where a route is usable only if each dataset lists it.
  bool needs_all_pages = false;
};

inline bool HasEnoughServingNodes(const std::set<int>& pages, const RouteCodec& callee,
                                  const std::string& version, int min_serving_count) {
  for (const int number : pages) {
    const auto page = callee.pages().find(std::to_string(number));
    if (page == callee.pages().end()) continue;
    for (const auto& [node, route] : page->second.nodes) {
      if (route.state == RouteState::kServing &&
          (route.version == version || route.standby_version == version) &&
          --min_serving_count == 0) {
        return true;
      }
    }
  }
  return false;
}

// Starts with the callee's default page count per caller, and doubles it until the pages list
// `min_serving_count` serving nodes on each of `caller.versions`, or all pages are selected.
// `callee` contains `subscribed_pages`. If the result has others, read them and call again.
inline std::set<int> SelectRoutePages(const RouteCaller& caller, const RouteCodec& callee,
                                      int min_serving_count,
                                      const std::set<int>& subscribed_pages) {
  const int page_count = callee.paging().page_count;
  const int first_page = GetPageIndex(caller.id, page_count);
  std::set<int> pages;
  for (int width = caller.needs_all_pages ? page_count : callee.paging().subscribed_page_count;;
       width *= 2) {
    for (int offset = 0; offset < std::min(width, page_count); ++offset)
      pages.insert((first_page + offset) % page_count);
    if (width >= page_count || !std::ranges::includes(subscribed_pages, pages)) return pages;
    const auto has_enough_nodes = [&](const std::string& version) {
      return HasEnoughServingNodes(pages, callee, version, min_serving_count);
    };
    if (std::ranges::all_of(caller.versions, has_enough_nodes)) return pages;
  }
}

}  // namespace lockstep
