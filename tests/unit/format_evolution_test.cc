// Format upgrades, unknown fields and capabilities, which let different releases share stored data.
#include <gmock/gmock.h>

#include "agent/store/formats.h"
#include "common/base/stored_format.h"
#include "common/model/dataset.h"
#include "tests/support/test_utils.h"

namespace lockstep {
namespace {

using nlohmann::json;
using testing::HasSubstr;
using testing::ThrowsMessage;

// Format 1 had "seconds", format 2 "millis", and format 3 has "timeout". "zone" was added to 3.
struct ExampleDocument {
  Duration timeout{};
  std::string zone = "default of this program";
  UnknownFields unknown;
};

void MapFields(auto& fields, ExampleDocument& document) {
  fields.Required("timeout", document.timeout);
  fields.Optional("zone", document.zone, "none");
}

void UpgradeExample(json& document, int from) {
  if (from == 1) document["millis"] = 1000 * document.at("seconds").get<int>();
  if (from == 2) document["timeout"] = document.at("millis");
  document.erase(from == 1 ? "seconds" : "millis");
}

ExampleDocument DecodeExample(std::string_view text) {
  return DecodeDocument<ExampleDocument>(text, {3, UpgradeExample});
}

TEST(FormatEvolution, AnOlderFormatIsUpgradedStepByStep) {
  for (const char* text :
       {R"({"format":1,"seconds":2,"other":[1]})", R"({"format":2,"millis":2000,"other":[1]})",
        R"({"format":3,"timeout":2000,"other":[1]})"}) {
    EXPECT_EQ(EncodeDocument(DecodeExample(text), {3}),
              R"({"format":3,"other":[1],"timeout":2000})");
  }
  EXPECT_THAT([] { DecodeExample(R"({"format":1})"); },
              ThrowsMessage<Error>(HasSubstr("damaged: cannot upgrade it from format 1")));
  EXPECT_THAT([] { DecodeExample(R"({"format":0,"timeout":1})"); },
              ThrowsMessage<Error>(HasSubstr("damaged: format: expected 1 or more, got 0")));
  EXPECT_THAT([] { DecodeExample(R"({"format":4,"timeout":1})"); },
              ThrowsMessage<Error>(testing::StartsWith("written in format 4")));
}

TEST(FormatEvolution, AnAddedKeyHasADefaultButIsStillChecked) {
  EXPECT_EQ(DecodeExample(R"({"format":3,"timeout":1})").zone, "none");
  EXPECT_EQ(DecodeExample(R"({"format":3,"timeout":1,"zone":"east"})").zone, "east");
  EXPECT_THAT([] { DecodeExample(R"({"format":3,"timeout":1,"zone":7})"); },
              ThrowsMessage<Error>(HasSubstr("damaged: zone: expected a string")));
}

TEST(FormatEvolution, DeeplyNestedUnknownFieldsAreRefused) {
  const std::string text =
      R"({"format":3,"timeout":1,"other":)" + std::string(100, '[') + std::string(100, ']') + "}";
  EXPECT_THAT([&] { DecodeExample(text); }, ThrowsMessage<Error>(HasSubstr("damaged")));
}

// Adds a field to the object at each of `pointers`, as a newer program would.
json AddFields(const std::string& text, std::initializer_list<const char*> pointers) {
  json document = json::parse(text);
  for (const char* pointer : pointers) {
    document.at(json::json_pointer(pointer))["new \"key\""] = {pointer, -1.5e-7, UINT64_MAX, "é\n"};
  }
  return document;
}

TEST(FormatEvolution, ARewrittenNodeRecordKeepsUnknownFieldsAtEveryLevel) {
  const NodeRecord original{{},
                            {},
                            {.slot = Slot{"T2"},
                             .withdrawal = Withdrawal(),
                             .failure = Failure(),
                             .drained = Attribution()}};
  json expected =
      AddFields(Encode(original), {"", "/times", "/drained", "/slot", "/withdrawal", "/failure"});
  NodeRecord node = Decode<NodeRecord>(expected.dump());
  EXPECT_EQ(node, original);
  node.slot->started = true;
  expected["slot"]["started"] = true;
  EXPECT_EQ(json::parse(Encode(node)), expected);

  node.slot = Slot{"T3"};
  EXPECT_EQ(json::parse(Encode(node))["slot"].size(), 5) << "a new slot inherits nothing";
}

TEST(FormatEvolution, UnknownFieldsFollowAnObjectThatMoves) {
  const json stored = AddFields(Encode(Rollouts{.waiting = Rollout{.id = "7", .version = "T2"}}),
                                {"", "/waiting", "/waiting/requested"});
  Rollouts rollouts = Decode<Rollouts>(stored.dump());
  rollouts.active = std::exchange(rollouts.waiting, std::nullopt);
  EXPECT_EQ(json::parse(Encode(rollouts))["active"], stored["waiting"]);

  const History full = AppendEvents({}, std::vector<Event>(kMaxEvents));
  const json history = AddFields(Encode(full), {"/events/1"});
  const json appended =
      json::parse(Encode(AppendEvents(Decode<History>(history.dump()), {Event()})));
  EXPECT_EQ(appended["events"][0], history["events"][1]);
}

TEST(FormatEvolution, AnAgentsStateKeepsUnknownFields) {
  const test::TempDirectory directory;
  const fs::path path = directory / "state.json";
  WriteLocalState(path, {.adopted_artifact = Artifact()});
  const json expected = AddFields(test::ReadFileOrEmpty(path), {"", "/adopted"});
  test::WriteTestFile(path, expected.dump());
  WriteLocalState(path, ReadLocalState(path));
  EXPECT_EQ(json::parse(test::ReadFileOrEmpty(path)), expected);
}

TEST(Capabilities, ASpecThatRequiresAnUnknownOneIsNotActedOn) {
  json spec = json::parse(
      Encode(Spec{.dataset = "index", .services = {{"a", {}}}, .swap_mode = SwapMode::kHot}));
  EXPECT_EQ(spec["requires"], json::array({"cut_streams", "hot_swap"}));
  spec["requires"].push_back("future");
  EXPECT_THAT([&] { Decode<Spec>(spec.dump()); },
              ThrowsMessage<Error>(testing::StartsWith(R"(it requires the capability "future")")));
}

TEST(Capabilities, SupportRequiresEveryAgentThatIsNotLost) {
  Dataset dataset{.spec = Spec{.dataset = "index", .services = {{"a", {}}}}};
  ServiceState& service = dataset.services["a"];
  service.nodes = {{"a1", {}}, {"a2", {}}};
  service.present = {{"a1", {}}, {"a2", {.capabilities = Capabilities::ForFirstRelease()}}};
  const auto is_supported = [&] {
    return IsSupportedByAllAgents(dataset, Capability::kUnknownFields);
  };
  EXPECT_FALSE(is_supported());
  EXPECT_TRUE(IsSupportedByAllAgents(dataset, Capability::kQueueOrder));
  service.present.erase("a2");
  EXPECT_FALSE(is_supported()) << "a2 may reconnect with the first release's capabilities";
  service.nodes["a2"].lost = true;
  EXPECT_TRUE(is_supported());
  dataset.gateways["front"].capabilities = Capabilities::ForFirstRelease();
  EXPECT_FALSE(is_supported());
}

}  // namespace
}  // namespace lockstep
