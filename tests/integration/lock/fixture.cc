#include "tests/integration/lock/fixture.h"

#include <algorithm>
#include <csignal>
#include <sstream>

namespace lockstep::test {
namespace {

// $1 is the test's directory and $2 the job. Both processes exit when that directory is removed.
constexpr const char* kJobScript = R"sh(
trap '' TERM
cd "$1"
for file in *.pids; do
  for id in $(cat "$file" 2>/dev/null); do
    if kill -0 "$id" 2>/dev/null; then echo "overlaps ${file%.pids}" >> journal; break; fi
  done
done
wait_loop="while [ -e '$1/$2.keep-running' ]; do sleep 0.01; done"
child=$(setsid sh -c "$wait_loop" >/dev/null & echo $!)
echo "$$ $child" > "$2.pids"
echo "start $2" >> journal
eval "$wait_loop"
rm "$2.pids"
echo "end $2" >> journal
)sh";

}  // namespace

ChildProcess& LockCommand::StartJob(const std::string& job, const StringList& lock_arguments) {
  WriteTestFile(directory / (job + ".keep-running"), "");
  StringList argv{"lock"};
  argv.insert(argv.end(), lock_arguments.begin(), lock_arguments.end());
  argv.insert(argv.end(), {"--", "sh", "-c", kJobScript, "sh", directory.path(), job});
  return StartLockstep(argv);
}

bool LockCommand::WaitForJobStart(const std::string& job) const {
  return WaitUntil([&] { return std::ranges::count(ReadJournal(), "start " + job) > 0; });
}

void LockCommand::FinishJob(const std::string& job) {
  fs::remove(directory / (job + ".keep-running"));
}

bool LockCommand::IsJobRunning(const std::string& job) const {
  std::istringstream pids(ReadFileOrEmpty(directory / (job + ".pids")));
  for (pid_t pid = 0; pids >> pid;) {
    if (::kill(pid, 0) == 0) return true;
  }
  return false;
}

std::unique_ptr<ChildProcess> LockCommand::StartPython(const std::string& script_name,
                                                       const StringList& arguments) {
  // Debian's own, since another on the PATH would not see python3-kazoo.
  StringList argv{"/usr/bin/python3", "-B", fs::path(SCRIPT_DIRECTORY) / script_name};
  argv.insert(argv.end(), arguments.begin(), arguments.end());
  return std::make_unique<ChildProcess>(argv, directory / (script_name + ".log"),
                                        zookeeper_address);
}

}  // namespace lockstep::test
