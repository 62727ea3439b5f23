// The command line of `lockstep-agent`.
#include <CLI/CLI.hpp>

#include "agent/process/supervisor.h"
#include "agent/run.h"
#include "agent/swap/node_hooks.h"
#include "common/runtime/program.h"

namespace lockstep {
namespace {

constexpr const char* kFooter =
    R"(A HOOK is a shell command or an http(s) URL. Commands get LOCKSTEP_DATASET, LOCKSTEP_SERVICE,
LOCKSTEP_SHARD, LOCKSTEP_NODE, LOCKSTEP_VERSION, LOCKSTEP_PREVIOUS_VERSION and LOCKSTEP_DATA_PATH.
The COMMAND of --exec gets PORT, LOCKSTEP_DATA_PATH, LOCKSTEP_VERSION and, for each callee, the URL
LOCKSTEP_CALL_<SERVICE>. In a hook's URL, {backend} is then the address of its process.

Examples:
  lockstep-agent --dataset index --service terms --data-dir /var/lib/terms \
      --address 10.0.0.7:8080 --exec ./server --health 'http://{backend}/health'
  lockstep-agent --dataset index --service terms --data-dir /var/lib/terms \
      --address 10.0.0.7:8080 --reload 'systemctl reload terms' --health http://127.0.0.1:8080/health
  lockstep-agent --dataset index --service web --data-dir /var/lib/web --reload 'nginx -s reload' \
      --address 10.0.0.8:80 --backend 8080 --call terms=9001
  lockstep-agent --gateway --dataset index --data-dir /var/lib/front --call web=8000
  lockstep-agent --config agent.json)";

template <typename Target>
void AddFlags(CLI::App& app, Settings<Target> settings, const char* group, AgentFlags& flags) {
  const std::map<std::string, std::vector<std::string>*> repeatable{{"dataset", &flags.datasets},
                                                                    {"call", &flags.calls}};
  for (const Setting<Target>& setting : settings) {
    if (!setting.flag) continue;
    std::optional<std::string>& value = flags.values[setting.key];
    CLI::Option* option = nullptr;
    if (!setting.value_name) {
      option = app.add_flag_callback(setting.flag, [&value] { value = "true"; });
    } else if (repeatable.contains(setting.key)) {
      option = app.add_option(setting.flag, *repeatable.at(setting.key))->allow_extra_args(false);
    } else {
      option = app.add_option(setting.flag, value);
    }
    if (setting.value_name) option->type_name(setting.value_name);
    option->description(setting.help)->group(group);
  }
}

ExitCode Main(int argc, char** argv) {
  if (argc > 1 && argv[1] == kSupervisorFlag) return RunSupervisor({argv + 2, argv + argc});
  CatchRestartSignal();
  AgentFlags flags;
  bool check_only = false;
  CLI::App app("Synchronizes one service instance's data and routes with its fleet.",
               "lockstep-agent");
  app.set_version_flag("--version", "lockstep-agent " LOCKSTEP_VERSION);
  app.footer(kFooter);
  app.add_option("--config", flags.config_file, "The same settings as JSON; flags override it")
      ->type_name("FILE");
  app.add_flag("--check-config", check_only, "Read the settings, change nothing, and exit");
  AddFlags<AgentConfig>(app, GetNodeSettings(), "Options", flags);
  AddFlags<DatasetConfig>(app, GetDatasetSettings(), "For each dataset", flags);
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return static_cast<ExitCode>(app.exit(error));
    ThrowInvalidInput("{}\nRun with --help for usage and examples.", error.what());
  }
  const AgentConfig config = ReadConfig(flags);
  if (check_only) {
    fmt::print("The settings are valid.\n");
    return ExitCode::kSuccess;
  }
  const std::string dataset = config.datasets.size() == 1 ? config.datasets.begin()->first : "";
  log::Configure(config.log_format,
                 NodeName{dataset, config.service, config.node}.MakeLogSubject(""));
  RunAgent(config);
  return ExitCode::kSuccess;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::RunProgram("lockstep-agent", [&] { return lockstep::Main(argc, argv); });
}
