#include "common/model/route_codec.h"

#include <algorithm>
#include <boost/crc.hpp>
#include <charconv>
#include <utility>

#include "common/base/error.h"
#include "common/routing/names.h"

namespace lockstep {
namespace {

constexpr size_t kMaxStateTableSize = 26;

struct StateRun {
  size_t count = 0;
  size_t state_index = 0;
};

// "12a3b" means twelve nodes with state_table[0], then three with state_table[1].
std::optional<StateRun> ConsumeStateRun(std::string_view& encoded_states) {
  StateRun run;
  const auto [next, error] = std::from_chars(
      encoded_states.data(), encoded_states.data() + encoded_states.size(), run.count);
  const auto digits = static_cast<size_t>(next - encoded_states.data());
  if (error != std::errc() || digits == encoded_states.size() || run.count > kMaxNodes)
    return std::nullopt;
  run.state_index = static_cast<size_t>(*next - 'a');
  encoded_states.remove_prefix(digits + 1);
  return run;
}

// Returns kMaxPages, an invalid index, if `page_name` is not a number.
size_t ParsePageIndex(const std::string& page_name) {
  size_t index = kMaxPages;
  std::from_chars(page_name.data(), page_name.data() + page_name.size(), index);
  return index;
}

size_t CountEncodedNodes(std::string_view encoded_states) {
  size_t length = 0;
  while (const auto run = ConsumeStateRun(encoded_states)) length += run->count;
  return length;
}

// Appends missing entries to `state_table`, even beyond kMaxStateTableSize.
std::string EncodePageStates(const RoutePage& page, std::vector<OverlayEntry>& state_table) {
  std::string encoded_states;
  for (auto first = page.nodes.begin(); first != page.nodes.end();) {
    const OverlayEntry entry{first->second.version, first->second.state};
    const auto last = std::find_if(first, page.nodes.end(), [&](const auto& node) {
      return node.second.state != entry.state || node.second.version != entry.version;
    });
    const auto state_index = std::ranges::find(state_table, entry) - state_table.begin();
    if (state_index == std::ssize(state_table)) state_table.push_back(entry);
    encoded_states +=
        std::to_string(std::distance(first, last)) + static_cast<char>('a' + state_index);
    first = last;
  }
  return encoded_states;
}

// Returns "" if `overlay` does not override page `page_name`.
std::string_view GetPageStates(const RouteOverlay& overlay, const std::string& page_name) {
  const size_t index = ParsePageIndex(page_name);
  return index < overlay.page_states.size() ? std::string_view(overlay.page_states[index]) : "";
}

// Applies the overlay's states to `page`, unless there are none or their node count differs.
void ApplyOverlay(const RouteOverlay& overlay, const std::string& page_name, RoutePage& page,
                  const RouteCodec::Listener& on_change) {
  std::string_view encoded_states = GetPageStates(overlay, page_name);
  if (CountEncodedNodes(encoded_states) != page.nodes.size()) return;
  auto node = page.nodes.begin();
  while (const auto run = ConsumeStateRun(encoded_states)) {
    const OverlayEntry& entry = overlay.state_table.at(run->state_index);
    for (size_t offset = 0; offset < run->count; ++offset, ++node) {
      RouteEntry& route = node->second;
      if (route.state == entry.state && route.version == entry.version) continue;
      route.state = entry.state;
      route.version = entry.version;
      on_change(node->first);
    }
  }
}

void ForEachDifference(const RoutePage& before, const RoutePage& after,
                       const RouteCodec::Listener& on_change) {
  auto old_entry = before.nodes.begin();
  for (const auto& [node, route] : after.nodes) {
    for (; old_entry != before.nodes.end() && old_entry->first < node; ++old_entry)
      on_change(old_entry->first);
    const bool known = old_entry != before.nodes.end() && old_entry->first == node;
    if (!known || (old_entry++)->second != route) on_change(node);
  }
  for (; old_entry != before.nodes.end(); ++old_entry) on_change(old_entry->first);
}

// The entries of a RouteTable that belong on one page.
using PageRoutes = std::vector<const RouteTable::value_type*>;

enum class PageChange { kNone, kStates, kNodes };

// During a rollout, ignores the version of a node that stays withdrawn: no caller sends to it.
PageChange ComparePage(const RoutePage& stored, const PageRoutes& desired, bool rollout_active) {
  if (stored.nodes.size() != desired.size()) return PageChange::kNodes;
  PageChange change = PageChange::kNone;
  auto old_entry = stored.nodes.begin();
  for (const auto* entry : desired) {
    const auto& [node, route] = *entry;
    const auto& [old_node, old_route] = *old_entry++;
    if (node != old_node || route.address != old_route.address) return PageChange::kNodes;
    const bool ignores_version = rollout_active && route.state == RouteState::kWithdrawn;
    if (route.state != old_route.state || (!ignores_version && route.version != old_route.version))
      change = PageChange::kStates;
  }
  return change;
}

}  // namespace

int GetPageIndex(std::string_view name, int page_count) {
  boost::crc_32_type hash;
  hash.process_bytes(name.data(), name.size());
  return static_cast<int>(hash.checksum() % static_cast<unsigned>(page_count));
}

void CheckPageStates(const RouteOverlay& overlay) {
  for (std::string_view encoded_states : overlay.page_states) {
    while (!encoded_states.empty()) {
      const auto run = ConsumeStateRun(encoded_states);
      if (!run || run->state_index >= overlay.state_table.size())
        ThrowFailure("overlay: an entry of strips is malformed or is not in legend");
    }
  }
}

std::vector<std::string> RouteCodec::ApplyHeader(const RoutesHeader& header,
                                                 const Listener& on_change) {
  paging_ = header.round.paging;
  const RouteOverlay before = std::exchange(overlay_, header.overlay);
  const bool same_state_table = before.state_table == overlay_.state_table;
  std::vector<std::string> stale_pages;
  for (auto& [name, page] : pages_) {
    const std::string_view states = GetPageStates(overlay_, name);
    if (states == GetPageStates(before, name) && (states.empty() || same_state_table)) continue;
    if (states.empty()) stale_pages.push_back(name);
    ApplyOverlay(overlay_, name, page, on_change);
  }
  return stale_pages;
}

void RouteCodec::ApplyPage(const std::string& name, std::optional<RoutePage> page,
                           const Listener& on_change) {
  const bool exists = page.has_value();
  RoutePage current = std::move(page).value_or(RoutePage());
  ApplyOverlay(overlay_, name, current, [](const std::string& /*node*/) {});
  ForEachDifference(pages_[name], current, on_change);
  pages_[name] = std::move(current);
  if (!exists) pages_.erase(name);
}

const RouteEntry* RouteCodec::FindRoute(const std::string& node) const {
  const auto find_in_page = [&](const RoutePage& page) {
    const auto found = page.nodes.find(node);
    return found == page.nodes.end() ? nullptr : &found->second;
  };
  const auto hashed_page = pages_.find(std::to_string(GetPageIndex(node, paging_.page_count)));
  const RouteEntry* route =
      hashed_page == pages_.end() ? nullptr : find_in_page(hashed_page->second);
  // While the page count is being doubled, the node may be on any page.
  for (auto page = pages_.begin(); !route && page != pages_.end(); ++page)
    route = find_in_page(page->second);
  return route;
}

RouteWrites RouteCodec::PlanWrites(const RouteTable& routes, Paging paging,
                                   bool rollout_active) const {
  std::vector<PageRoutes> routes_by_page(paging.page_count);
  for (const auto& entry : routes)
    routes_by_page[GetPageIndex(entry.first, paging.page_count)].push_back(&entry);

  RouteWrites writes;
  for (const auto& [name, page] : pages_) {
    const size_t index = ParsePageIndex(name);
    if (index >= routes_by_page.size() || routes_by_page[index].empty() ||
        name != std::to_string(index))
      writes.pages[name] = std::nullopt;
  }
  std::vector<std::string> pages_with_same_nodes;
  for (size_t index = 0; index < routes_by_page.size(); ++index) {
    if (routes_by_page[index].empty()) continue;
    const std::string name = std::to_string(index);
    const auto stored = pages_.find(name);
    const PageChange change =
        stored == pages_.end() ? PageChange::kNodes
                               : ComparePage(stored->second, routes_by_page[index], rollout_active);
    if (change == PageChange::kNone) continue;
    if (change == PageChange::kStates) pages_with_same_nodes.push_back(name);
    RoutePage& page = writes.pages[name].emplace();
    for (const auto* entry : routes_by_page[index])
      page.nodes.emplace_hint(page.nodes.end(), *entry);
  }
  if (writes.pages.empty() && (rollout_active || overlay_ == RouteOverlay()))
    return {.overlay = overlay_};

  // Every caller reads the header, but only its subscribers read a page, so the overlay is cheaper
  // only if many pages change. A page already in the overlay stays there, since removing it
  // rewrites both the page and the header.
  const bool is_overlay_cheaper =
      std::ssize(writes.pages) * paging.subscribed_page_count >= paging.page_count;
  std::map<std::string, const RoutePage*> overlaid;
  for (const auto& [name, page] : pages_) {
    if (!writes.pages.contains(name) && !GetPageStates(overlay_, name).empty())
      overlaid[name] = &page;
  }
  for (const std::string& name : pages_with_same_nodes) {
    if (is_overlay_cheaper || !GetPageStates(overlay_, name).empty())
      overlaid[name] = &writes.pages[name].value();
  }
  // Existing `state_table` entries keep their index, so that a caller can skip unchanged pages.
  RouteOverlay overlay{.state_table = overlay_.state_table};
  for (const auto& [name, page] : overlaid) {
    overlay.page_states.resize(std::max(overlay.page_states.size(), ParsePageIndex(name) + 1));
    overlay.page_states[ParsePageIndex(name)] = EncodePageStates(*page, overlay.state_table);
  }
  if (rollout_active && !overlaid.empty() && overlay.state_table.size() <= kMaxStateTableSize) {
    writes.overlay = std::move(overlay);
    for (const auto& [name, page] : overlaid) writes.pages.erase(name);
  } else {
    for (const auto& [name, page] : overlaid) writes.pages.try_emplace(name, *page);
  }
  return writes;
}

}  // namespace lockstep
