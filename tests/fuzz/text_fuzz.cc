// Fuzzes the parsers of specs, command-line values, version headers and lock znode names.
#include <array>
#include <functional>

#include "common/artifact/location.h"
#include "common/base/text.h"
#include "common/base/user_json.h"
#include "common/model/records.h"
#include "common/model/time_windows.h"
#include "common/routing/names.h"
#include "common/runtime/hook_runner.h"
#include "common/zookeeper/lock_queue.h"
#include "common/zookeeper/session.h"
#include "tests/fuzz/input.h"

namespace lockstep::fuzz {
namespace {

using Text = const std::string&;

void FuzzSpec(Text text) {
  const Spec spec = ReadSpec(UserJson::Parse(text, "spec.json"));
  Require(IsAccepted([&] { Require(Decode<Spec>(Encode(spec)) == spec, "a spec round-trips"); }),
          "an accepted spec can be decoded");
}

void FuzzVersionHeader(Text text) {
  FindVersion(text, "index");
  if (!IsValidVersionHeader(text)) return;
  const Versions versions = ParseVersionHeader(text);
  Require(MatchesVersions(text, versions), "a version header matches its own versions");
  Require(ParseVersionHeader(FormatVersionHeader(versions)) == versions,
          "a version header round-trips");
}

void FuzzUrl(Text text) {
  if (GetScheme(text) == Scheme::kPath) return;
  const std::string url = ValidateSourceUrl(text);
  GetBaseName(url);
  GetParentLocation(url);
  Require(GetBaseName(JoinLocation(url, "a %?#b")) == "a %?#b",
          "a file name round-trips through a URL");
}

void FuzzLockNames(Text text) {
  const std::vector<std::string> names = Split(text, ' ');
  for (const std::string& name : zk::SortContenders(names)) {
    zk::GetContenderOwner(name);
    zk::IsExclusiveContender(name);
  }
}

}  // namespace

void FuzzOneInput(std::string_view input) {
  static const std::array<std::function<void(Text)>, 13> parsers{
      FuzzSpec,
      [](Text text) { FuzzSpec(R"({"dataset": "d", "services": {"a": {}}, )" + text + "}"); },
      [](Text text) {
        FuzzSpec(R"({"dataset": "d", "services": {"b": {}, "a": {"calls": ["b"], )" + text + "}}}");
      },
      FuzzVersionHeader,
      FuzzUrl,
      FuzzLockNames,
      [](Text text) {
        const Duration duration = ParseDuration(text);
        Require(ParseDuration(FormatDuration(duration)) == duration, "a duration round-trips");
      },
      [](Text text) { ParseNodeCount(text); },
      [](Text text) { ParseRate(text); },
      [](Text text) { ParseAddress(FormatAddress(ParseLocalAddress(text))); },
      [](Text text) { zk::ParseEnsemble(text); },
      [](Text text) { GetWindowState({CheckWindow(text)}, WallTime(std::chrono::days(20'000))); },
      [](Text text) { ContainsLabel(text, "T1"); }};
  const auto& parse = parsers.at(ConsumeChoice(input, parsers.size()));
  IsAccepted([&] { parse(std::string(input)); });
}

}  // namespace lockstep::fuzz
