// Parses the command line of `lockstep` and dispatches to a subcommand.
#include <CLI/CLI.hpp>

#include "common/base/text.h"
#include "common/runtime/log.h"
#include "common/runtime/program.h"
#include "common/storage/zookeeper_options.h"
#include "coordinator/cli/commands.h"
#include "coordinator/lock/lock_command.h"

namespace lockstep {
namespace {

constexpr const char* kOverview = R"(Examples:
  lockstep serve --dev                       a coordinator, with a private ZooKeeper
  lockstep apply index.json                  declare a dataset and its services
  lockstep rollout index --from /srv/v41     roll new data across them
  lockstep status                            show progress, and what blocks it

Exit codes: 0 done, 1 failed or rolled back, 2 refused or bad input,
3 ZooKeeper unreachable, 4 replaced by a newer rollout, 130 detached.)";

// `value_name` is the placeholder in --help.
CLI::Option* AddOption(CLI::App& command, const char* name, const char* value_name, auto& target,
                       const char* description) {
  return command.add_option(name, target, description)
      ->type_name(value_name)
      ->allow_extra_args(false);
}

void AddRequiredArgument(CLI::App& command, const char* name, std::string& target,
                         const char* description = "") {
  AddOption(command, name, "", target, description)->required();
}

void AddLimitOptions(CLI::App& command, LimitArgs& limits) {
  AddOption(command, "--min-capacity", "PERCENT", limits.min_capacity,
            "Overrides the spec's floor for this run");
  AddOption(command, "--max-parallel", "N|PERCENT", limits.max_parallel,
            "Overrides every service's max_parallel for this run");
}

class CommandLine {
 public:
  CommandLine() {
    app_.set_version_flag("--version", "lockstep " LOCKSTEP_VERSION);
    AddZooKeeperOptions(app_);
    AddServe();
    AddApplyPlanAndPack();
    AddRolloutAndRollback();
    AddPauseAndResume();
    AddDisplayCommands();
    AddNodeCommands();
    AddAccessCommands();
    AddLockFlags(AddCommand(app_, "lock", "Run a command while holding a lock", kLockExamples,
                            RunLock, lock_),
                 lock_);
    // Last, or the commands would inherit these.
    app_.require_subcommand(0, 1);
    app_.footer(kOverview);
  }

  ExitCode Run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      if (error.get_exit_code() == 0) return static_cast<ExitCode>(app_.exit(error));
      RejectUnknownCommand();
      ThrowInvalidInput("{}\nRun with --help for usage and examples.", error.what());
    }
    if (!action_) ThrowInvalidInput("a command is needed\n\n{}", app_.help());

    if (!std::equal(lock_.command.begin(), lock_.command.end(),
                    argv + argc - lock_.command.size())) {
      ThrowInvalidInput(
          "an option follows the command, and could be its own or ours; put -- before the command");
    }

    log::Configure(WithErrorContext("--log-format", [&] { return log::ParseFormat(log_format_); }));
    zk::SessionOptions zookeeper = GetDefaultSessionOptions();
    if (address_) zookeeper.address = *address_;
    if (session_timeout_) {
      zookeeper.timeout = WithErrorContext("--session-timeout",
                                           [&] { return ParseSessionTimeout(*session_timeout_); });
    }
    return action_(zookeeper);
  }

 private:
  void RejectUnknownCommand() {
    const std::vector<std::string> unparsed = app_.remaining();
    if (!app_.get_subcommands().empty() || unparsed.empty() || unparsed[0].starts_with('-')) return;
    std::vector<std::string> names;
    for (const CLI::App* command : app_.get_subcommands({})) names.push_back(command->get_name());
    ThrowInvalidInput("{}", DescribeUnknownName("command", unparsed[0], names));
  }

  void AddZooKeeperOptions(CLI::App& command) {
    AddOption(command, "--zk", "HOST:PORT,...[/CHROOT]", address_,
              "ZooKeeper (default $LOCKSTEP_ZK, then 127.0.0.1:2181)");
    AddOption(command, "--session-timeout", "DURATION", session_timeout_,
              "ZooKeeper session timeout (default 10s)");
    AddOption(command, "--zk-auth-file", "FILE", auth_file_,
              "From `lockstep access create` (default $LOCKSTEP_ZK_AUTH_FILE)");
    AddOption(command, "--zk-tls-ca", "FILE", tls_flags_.ca,
              "Use TLS, and trust these authorities (default $LOCKSTEP_ZK_TLS_CA)");
    AddOption(command, "--zk-tls-cert", "FILE", tls_flags_.certificate,
              "TLS client certificate (default $LOCKSTEP_ZK_TLS_CERT)");
    AddOption(command, "--zk-tls-key", "FILE", tls_flags_.key,
              "Its private key (default $LOCKSTEP_ZK_TLS_KEY)");
  }

  // The command calls `run` with `args`, which are members that the parser fills in. If `run` also
  // takes the session options, the command gets the ZooKeeper flags.
  CLI::App& AddCommand(CLI::App& parent, const char* name, const char* description,
                       const std::string& examples, auto run, const auto&... args) {
    CLI::App& command = *parent.add_subcommand(name, description);
    command.footer("Examples:\n" + examples);
    constexpr bool kUsesZooKeeper = !std::is_invocable_v<decltype(run), decltype(args)...>;
    if (kUsesZooKeeper) AddZooKeeperOptions(command);
    const auto action = [&, run]([[maybe_unused]] zk::SessionOptions& zookeeper) {
      if constexpr (kUsesZooKeeper) {
        ConfigureLogin(zookeeper, auth_file_);
        ConfigureTls(zookeeper, tls_flags_);
        return run(zookeeper, args...);
      } else {
        return run(args...);
      }
    };
    return *command.callback([this, action] { action_ = action; });
  }

  void AddServe() {
    CLI::App& serve =
        AddCommand(app_, "serve", "Run a coordinator; any number may run, and one leads",
                   "  lockstep serve --zk zk1:2181,zk2:2181,zk3:2181/search\n"
                   "  lockstep serve --check ./error-rate.sh --notify https://chat.example/hook\n"
                   "  lockstep serve --dev --http 7070",
                   RunServe, serve_);
    AddOption(serve, "--log-format", "text|json", log_format_,
              "Log format on standard error (default text)");
    serve.add_flag("--dev", serve_.dev, "Also run a private ZooKeeper on loopback, at --zk");
    AddOption(serve, "--dev-dir", "DIRECTORY", serve_.dev_dir,
              "Keep its data here, instead of discarding it")
        ->needs("--dev");
    AddOption(serve, "--check", "HOOK", serve_.check,
              "Runs during canary holds, and can fail them");
    AddOption(serve, "--check-interval", "DURATION", serve_.check_interval,
              "Time between checks (default 10s)")
        ->needs("--check");
    serve.add_flag("--no-check", serve_.no_check, "Pass canaries unchecked again, after --check")
        ->excludes("--check");
    AddOption(serve, "--notify", "HOOK", serve_.notify,
              "Gets each start, hold, failure and finish");
    AddOption(serve, "--hook-timeout", "DURATION", serve_.hook_timeout,
              "Timeout of each hook (default 1m)");
    AddOption(serve, "--http", "[HOST:]PORT", serve_.http,
              "Serves the dashboard, /metrics and /healthz; a bare port is on loopback");
  }

  CLI::Option* AddFollowSymlinksFlag(CLI::App& command) {
    return command.add_flag("--follow-symlinks", rollout_.follow_symlinks,
                            "Replace each symlink in a source directory with its target");
  }

  void AddApplyPlanAndPack() {
    CLI::App& apply = AddCommand(
        app_, "apply", "Create or change a dataset",
        "  lockstep apply index.json\n\n"
        "where index.json is\n"
        "  {\"dataset\": \"index\", \"min_capacity\": \"50%\",\n"
        "   \"services\": {\"a\": {\"calls\": [\"b\"]}, \"b\": {\"max_parallel\": \"25%\"}}}",
        RunApply, argument_, insecure_);
    AddRequiredArgument(apply, "SPEC.json", argument_);
    apply.add_flag("--insecure", insecure_,
                   "Create the first dataset even if ZooKeeper is unprotected and not on loopback");

    CLI::App& plan = AddCommand(
        app_, "plan", "Show the order of swaps, lowest capacity and duration; change nothing",
        "  lockstep plan index\n  lockstep plan index.json --nodes a=4 --nodes b=12 --json",
        RunPlan, plan_);
    AddRequiredArgument(plan, "DATASET|SPEC.json", plan_.dataset_or_spec_file,
                        "A live dataset, or a spec file");
    AddOption(plan, "--nodes", "SERVICE=COUNT", plan_.nodes,
              "Node count for a spec file; give one per service");
    plan.add_flag("--json", plan_.json, "Print JSON");
    plan.add_flag("--rollback", plan_.rollback, "Plan `lockstep rollback` of a live dataset");
    AddLimitOptions(plan, plan_.limits);

    CLI::App& pack =
        AddCommand(app_, "pack",
                   "Write the manifest that lets any static server or S3 serve data, with deltas",
                   "  lockstep pack /srv/builds/41        writes /srv/builds/41/lockstep.manifest\n"
                   "  lockstep pack /srv/model.bin        writes /srv/model.bin.lockstep",
                   RunPack, argument_, rollout_.follow_symlinks);
    AddFollowSymlinksFlag(pack);
    AddRequiredArgument(pack, "SOURCE", argument_, "A directory, a file or an archive");
  }

  void AddRolloutAndRollback() {
    CLI::App& rollout = AddCommand(
        app_, "rollout", "Publish a version and roll it out; Ctrl-C only detaches",
        "  lockstep rollout index --from /srv/builds/41      has a directory for each service\n"
        "  lockstep rollout index --version T2 --from a=/srv/terms --from b=/srv/postings\n"
        "  lockstep rollout index --from s3://builds/41      after `lockstep pack` and an upload\n"
        "  lockstep rollout index                            same data; runs the hooks again\n"
        "  lockstep rollout index --version T2               follows T2 if it is under way",
        RunRollout, rollout_);
    AddOption(rollout, "--version", "LABEL", rollout_.version,
              "Its label (default: the time, in UTC)");
    CLI::App& rollback = AddCommand(
        app_, "rollback", "Go back to the last good version, and pin it until `resume`",
        "  lockstep rollback index\n"
        "  lockstep rollback index --to T1 --from /mnt/backup/T1      if its source has moved\n"
        "  lockstep rollback index --to T1 --max-parallel 25% --min-capacity 25%",
        RunRollback, rollout_);
    AddOption(rollback, "--to", "LABEL", rollout_.version,
              "A published version that has not failed");
    for (CLI::App* command : {&rollout, &rollback}) {
      AddOption(*command, "--from", "[SERVICE=]SOURCE", rollout_.sources,
                "A directory, file or archive; by path, http(s):// or s3://");
      AddOption(*command, "--manifest", "FILE", rollout_.manifests,
                "A local copy of the manifest, if only the agents can read the source")
          ->needs("--from");
      AddOption(*command, "--strip-components", "N", rollout_.strip_components,
                "Drop that many leading directories from an archive's paths")
          ->needs("--from");
      AddFollowSymlinksFlag(*command)->needs("--from");
      if (command == &rollout) {
        rollout.add_flag("--now", rollout_.preempt, "Take over from a rollout that is under way");
        rollout.add_flag("--allow-size-change", rollout_.allow_size_change,
                         "Skip the spec's max_size_change for this version");
      }
      AddRequiredArgument(*command, "DATASET", rollout_.dataset);
      command->add_flag("--detach", rollout_.detach, "Return once the request is stored");
      AddLimitOptions(*command, rollout_.limits);
    }
    rollback.get_option("--from")->needs("--to");
  }

  void AddPauseAndResume() {
    CLI::App& pause = AddCommand(app_, "pause", "Start no more swaps; those under way finish",
                                 "  lockstep pause index", RunPause, argument_);
    AddRequiredArgument(pause, "DATASET", argument_);

    CLI::App& resume =
        AddCommand(app_, "resume", "Clear a pause, else a failure, else a manual hold, else a pin",
                   "  lockstep resume index\n  lockstep resume index --skip-step", RunResume,
                   argument_, skip_step_, unpin_);
    AddRequiredArgument(resume, "DATASET", argument_);
    resume.add_flag("--skip-step", skip_step_, "Instead, pass the canary step at once, unchecked");
    resume.add_flag("--unpin", unpin_, "Instead, clear only the pin")->excludes("--skip-step");
  }

  void AddDisplayCommands() {
    CLI::App& status =
        AddCommand(app_, "status", "Show each node, and what a rollout is waiting for",
                   "  lockstep status\n  lockstep status index --json\n  lockstep status --watch",
                   RunStatus, dataset_, json_, watch_);
    AddOption(status, "DATASET", "", dataset_, "Default: all");

    CLI::App& history = AddCommand(
        app_, "history", "Show who did what and when, and how long each node took",
        "  lockstep history index\n  lockstep history index --json", RunHistory, argument_, json_);
    AddRequiredArgument(history, "DATASET", argument_);

    CLI::App& tree = AddCommand(app_, "tree", "Show the znodes and their values",
                                "  lockstep tree\n  lockstep tree /updating/index --watch", RunTree,
                                argument_, watch_);
    AddOption(tree, "PATH", "", argument_,
              "Its value is shown in full; descendants' are truncated");

    for (CLI::App* command : {&status, &history}) command->add_flag("--json", json_, "Print JSON");
    for (CLI::App* command : {&status, &tree})
      command->add_flag("--watch", watch_, "Refresh the output until Ctrl-C");
  }

  void AddNodeCommands() {
    CLI::App& node = *app_.add_subcommand("node", "Drain, resume, retry or remove one node");
    node.footer("Examples:\n  lockstep node drain b/b1\n  lockstep node resume b/b1");
    const auto add = [&](const char* name, const char* description, auto run) -> CLI::App& {
      CLI::App& command = AddCommand(node, name, description,
                                     fmt::format("  lockstep node {} b/b1", name), run, node_);
      AddRequiredArgument(command, "NODE", node_.id, "As SERVICE/NODE");
      return command;
    };
    CLI::App& drain =
        add("drain", "Take a node out of service, and wait until it is idle", RunNodeDrain);
    drain.add_flag("--force", node_.force, "Even if capacity falls below the floor");
    drain.add_flag("--detach", node_.detach, "Return once the request is stored");
    add("resume", "Return a drained node to service, on the version that the mesh needs",
        RunNodeResume);
    add("retry", "Verify and repair a node's data, and let it try again if it has failed",
        RunNodeRetry);
    add("remove", "Delete a node whose agent is gone, so that it no longer counts", RunNodeRemove);
    node.require_subcommand(1);
  }

  void AddAccessCommands() {
    CLI::App& access = *app_.add_subcommand("access", "Create credentials and set ZooKeeper ACLs");
    access.require_subcommand(1);
    CLI::App& create = AddCommand(
        access, "create", "Write operator.json, agent.json and reader.json, with new passwords",
        "  lockstep access create keys", RunAccessCreate, argument_);
    AddRequiredArgument(create, "DIRECTORY", argument_);

    CLI::App& protect = AddCommand(
        access, "protect", "Give every znode the ACL for these passwords",
        "  lockstep access protect --zk-auth-file keys/operator.json\n"
        "  lockstep access protect --zk-auth-file new/operator.json --previous keys/operator.json",
        RunAccessProtect, previous_auth_file_);
    AddOption(protect, "--previous", "FILE", previous_auth_file_,
              "The operator's file that is replaced");

    CLI::App& adopt =
        AddCommand(access, "adopt", "Let agents publish the one version that they --adopt",
                   "  lockstep access adopt index v1", RunAccessAdopt, argument_, adopted_version_);
    AddRequiredArgument(adopt, "DATASET", argument_);
    AddRequiredArgument(adopt, "VERSION", adopted_version_);
  }

  CLI::App app_{"Rolls new data across a live, layered fleet.", "lockstep"};
  std::function<ExitCode(zk::SessionOptions&)> action_;
  std::optional<std::string> address_;
  std::optional<std::string> session_timeout_;
  std::optional<std::string> auth_file_;
  ZooKeeperTlsFlags tls_flags_;
  std::string log_format_ = "text";
  std::optional<std::string> previous_auth_file_;
  std::string adopted_version_;
  std::string argument_;  // The first positional argument of a command without an Args struct.
  std::optional<std::string> dataset_;
  bool json_ = false;
  bool watch_ = false;
  bool skip_step_ = false;
  bool unpin_ = false;
  bool insecure_ = false;
  NodeArgs node_;
  LockArgs lock_;
  ServeArgs serve_;
  PlanArgs plan_;
  RolloutArgs rollout_;
};

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  return lockstep::RunProgram("lockstep", [&] { return lockstep::CommandLine().Run(argc, argv); });
}
