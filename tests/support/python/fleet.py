"""The real programs on loopback: ZooKeeper, a coordinator, agents and their HAProxies."""

import contextlib
import http.client
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from process_table import Process, list_processes

HOST = "127.0.0.1"
DATASET = "index"
TIMEOUT_SECONDS = 120


def wait_until(condition: Callable[[], object], description: str,
               poll_seconds: float = 0.01) -> None:
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"timed out waiting until {description}")
        time.sleep(poll_seconds)


def is_listening(port: int) -> bool:
    with socket.socket() as connection:
        return connection.connect_ex((HOST, port)) == 0


def start_process(command: Iterable[object], log_path: Path, directory: Path | None = None,
                  environment: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
    """Appends the output to `log_path`. The caller must stop the process."""
    with log_path.open("ab") as log:
        return subprocess.Popen([str(argument) for argument in command], cwd=directory,
                                env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)


def get_agent_name(node: str) -> str:
    """Returns the process name under which a Fleet tracks the agent of `node`."""
    return f"{node}-agent"


def format_call_port(service_id: str) -> str:
    """Returns a shell word for an --exec command, which expands to the port for `service_id`."""
    return f'"${{LOCKSTEP_CALL_{service_id.upper().replace("@", "_")}##*:}}"'


def get_nodes_by_name(dataset_status: Mapping[str, Any]) -> dict[str, Any]:
    return {node["name"]: node for service in dataset_status["services"]
            for node in service["nodes"]}


def send_http_request(
        port: int, path: str, method: str = "GET",
        headers: Mapping[str, str] | None = None) -> tuple[int, str, http.client.HTTPMessage]:
    """Sends one request on a new connection. Returns the status, the body and the headers."""
    connection = http.client.HTTPConnection(HOST, port, timeout=TIMEOUT_SECONDS)
    with contextlib.closing(connection):
        connection.request(method, path, headers=dict(headers or {}))
        response = connection.getresponse()
        return response.status, response.read().decode(), response.headers


class Fleet:
    """Create one with run_fleet(), which stops all of its processes on exit."""

    def __init__(self, programs_dir: Path, directory: Path, cleanup: contextlib.ExitStack) -> None:
        self.directory = directory
        self._programs_dir = programs_dir
        self._cleanup = cleanup
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._commands: dict[str, list[str]] = {}
        self._original_commands: dict[str, list[str]] = {}  # Before any restart_with_programs().
        self._nodes: set[str] = set()
        self.zookeeper_port = self.reserve_port()
        self.zookeeper_address = f"{HOST}:{self.zookeeper_port}"  # Used by processes started later.
        # Runs after the agents have stopped, because an agent would restart its processes.
        cleanup.callback(self._kill_exec_processes)

    def reserve_port(self) -> int:
        """Returns a port that stays bound, so that only an explicit bind to it can succeed."""
        reservation = self._cleanup.enter_context(socket.socket())
        reservation.bind((HOST, 0))
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        return int(reservation.getsockname()[1])

    def start(self, name: str, *command: object) -> int:
        """Starts `command` as the process `name`, and returns its process id."""
        self._commands[name] = [str(argument) for argument in command]
        process = start_process(command, self.get_log_path(name),
                                environment=self._get_environment())
        self._processes[name] = process
        self._cleanup.callback(_stop_process, process)
        return process.pid

    def get_pid(self, name: str) -> int:
        return self._processes[name].pid

    def send_signal(self, name: str, signal_number: int) -> None:
        self._processes[name].send_signal(signal_number)

    def kill(self, name: str) -> None:
        self._check_processes_alive()
        process = self._processes.pop(name)
        process.kill()
        process.wait()

    def reap(self, name: str) -> int:
        """Waits for a process that is expected to exit, and returns its exit code."""
        return self._processes.pop(name).wait(TIMEOUT_SECONDS)

    def restart(self, name: str) -> None:
        """Reruns the command of `name`. Call it after kill() or reap()."""
        self.start(name, *self._commands[name])

    def set_programs_dir(self, programs_dir: Path) -> None:
        """Selects the directory of `lockstep` and `lockstep-agent` for later commands."""
        self._programs_dir = programs_dir.resolve()

    def get_program_path(self, name: str) -> Path:
        return self._programs_dir / name

    def restart_with_programs(self, name: str, programs_dir: Path, *extra_flags: object) -> None:
        """Like restart(), with the program in `programs_dir`. `extra_flags` apply only once."""
        executable, *arguments = self._original_commands.setdefault(name, self._commands[name])
        self.start(name, programs_dir.resolve() / Path(executable).name, *arguments, *extra_flags)

    def start_coordinator(self, name: str, *flags: object) -> None:
        """Starts `lockstep serve` as the process `name`."""
        self.start(name, self._programs_dir / "lockstep", "serve", *flags)

    def start_dev_coordinator(self, spec: dict[str, object]) -> None:
        """Starts `lockstep serve --dev`, which also runs ZooKeeper, and applies `spec`."""
        self._start_dev_server("coordinator")
        self.apply_spec(spec)

    def start_zookeeper(self) -> int:
        """Starts a standalone server through `serve --dev`. Returns its process id."""
        # The coordinator in that process uses a separate chroot, so it manages no dataset.
        self._start_dev_server("zookeeper", "--zk", f"{self.zookeeper_address}/unused")
        parent_pid = self.get_pid("zookeeper")
        return int(Path(f"/proc/{parent_pid}/task/{parent_pid}/children").read_text())

    def apply_spec(self, spec: dict[str, object], *flags: object) -> None:
        path = self.directory / "spec.json"
        path.write_text(json.dumps({"dataset": DATASET, **spec}))
        self.run_lockstep("apply", path, *flags)

    def start_agent(self, node: str, *flags: object, dataset: str = DATASET,
                    launcher: Iterable[object] = ()) -> int:
        """`launcher` is a command prefix that must exec its arguments."""
        self._nodes.add(node)
        # Cleanups run in reverse order. A running agent would restart the killed HAProxy.
        self._cleanup.callback(self.kill_haproxy, node)
        return self.start(get_agent_name(node), *launcher, self._programs_dir / "lockstep-agent",
                          "--dataset", dataset, "--node", node, "--data-dir", self.directory / node,
                          *flags)

    def wait_for_agents(self) -> None:
        def get_joined_nodes() -> set[str]:
            datasets = json.loads(self.run_lockstep("status", "--json"))["datasets"]
            return {*(node["name"] for dataset in datasets for service in dataset["services"]
                      for node in service["nodes"]),
                    *(gateway for dataset in datasets for gateway in dataset["gateways"])}

        started_nodes = {node for node in self._nodes if get_agent_name(node) in self._processes}
        self.wait_until(lambda: started_nodes <= get_joined_nodes(), "every agent has joined")

    def wait_until(self, condition: Callable[[], object], description: str,
                   poll_seconds: float = 0.01) -> None:
        """Polls `condition`. Raises RuntimeError as soon as a process exits unexpectedly."""
        def check_condition() -> object:
            self._check_processes_alive()
            return condition()

        wait_until(check_condition, description, poll_seconds)

    def wait_for_log(self, name: str, text: str, count: int = 1) -> None:
        """Waits until the log of the process `name` contains `text` at least `count` times."""
        self.wait_until(lambda: self.read_log(name).count(text) >= count, f"{name} logs {text!r}")

    def try_lockstep(self, *arguments: object,
                     timeout: float = TIMEOUT_SECONDS) -> subprocess.CompletedProcess[str]:
        """Runs a `lockstep` command without checking its exit code."""
        command = [str(argument) for argument in (self._programs_dir / "lockstep", *arguments)]
        return subprocess.run(command, env=self._get_environment(), capture_output=True, text=True,
                              timeout=timeout)

    def run_lockstep(self, *arguments: object, timeout: float = TIMEOUT_SECONDS) -> str:
        result = self.try_lockstep(*arguments, timeout=timeout)
        if result.returncode != 0:
            raise RuntimeError(f"{' '.join(result.args)} failed:\n{result.stdout}{result.stderr}")
        return result.stdout

    def get_dataset_status(self, dataset: str = DATASET) -> Any:
        return json.loads(self.run_lockstep("status", dataset, "--json"))["datasets"][0]

    def get_standbys(self, dataset: str = DATASET) -> dict[str, tuple[str, str]]:
        """Returns (version, phase) for each node that has a standby."""
        return {name: (node["standby"]["version"], node["standby"]["phase"])
                for name, node in get_nodes_by_name(self.get_dataset_status(dataset)).items()
                if node.get("standby")}

    def wait_for_unload(self, dataset: str = DATASET) -> None:
        self.wait_until(lambda: not self.get_standbys(dataset), "no node has a standby", 0.1)

    def list_exec_processes(self) -> list[Process]:
        """Returns the supervisors and service processes of all agents that have --exec."""
        started_pids = {process.pid for process in self._processes.copy().values()}
        return [process for process in list_processes(self.directory)
                if process.pid not in started_pids]

    def list_service_processes(self, node: str) -> list[Process]:
        """Returns the processes that run the --exec command of `node`."""
        return [process for process in self.list_exec_processes()
                if process.is_service and process.uses_directory(self.directory / node)]

    def read_local_state(self, node: str) -> Any:
        path = self.directory / node / DATASET / "state.json"
        try:
            return json.loads(path.read_text())
        except json.JSONDecodeError:  # The read overlapped the agent's in-place write.
            return json.loads(path.read_text())

    def get_current_link(self, node: str) -> Path:
        return self.directory / node / DATASET / "current"

    def get_haproxy_pid(self, node: str) -> int:
        return int((self.directory / node / ".lockstep/haproxy/haproxy.pid").read_text())

    def print_logs(self) -> None:
        for name in self._processes:
            for line in self.read_log(name).splitlines()[-8:]:
                print(f"{name}: {line}", file=sys.stderr)

    def get_log_path(self, name: str) -> Path:
        return self.directory / f"{name}.log"

    def read_log(self, name: str) -> str:
        return self.get_log_path(name).read_bytes().decode(errors="replace")

    def kill_haproxy(self, node: str) -> None:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            pid = self.get_haproxy_pid(node)
            with open(os.pidfd_open(pid)) as pidfd:
                # If HAProxy has exited, its pid may have been reused.
                if bytes(self.directory / node) in Path(f"/proc/{pid}/cmdline").read_bytes():
                    signal.pidfd_send_signal(pidfd.fileno(), signal.SIGKILL)
                    select.select([pidfd], [], [], TIMEOUT_SECONDS)

    def _kill_exec_processes(self) -> None:
        def kill_remaining() -> bool:
            processes = self.list_exec_processes()
            for process in processes:
                process.send_signal(signal.SIGKILL)
            return not processes

        # A supervisor may start a process between the listing and its own kill.
        wait_until(kill_remaining, "no supervisor or service process is left")

    def _start_dev_server(self, name: str, *flags: object) -> None:
        self.start_coordinator(name, "--dev", "--dev-dir", self.directory / "zookeeper", *flags)
        self.wait_for_log(name, "standing for election")

    def _get_environment(self) -> dict[str, str]:
        return {**os.environ, "LOCKSTEP_ZK": self.zookeeper_address}

    def _check_processes_alive(self) -> None:
        for name, process in self._processes.copy().items():
            # Another thread may have killed it on purpose since the copy.
            if process.poll() is not None and self._processes.get(name) is process:
                raise RuntimeError(f"{name} exited with code {process.returncode}")


def _stop_process(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    process.send_signal(signal.SIGCONT)
    try:
        process.wait(timeout=10)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


@contextlib.contextmanager
def run_fleet(programs_dir: Path) -> Iterator[Fleet]:
    # HAProxy is a daemon, so SIGTERM must raise an exception for the cleanups to kill it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.ExitStack() as cleanup:
        directory = Path(tempfile.mkdtemp(prefix="lockstep-test-")).resolve()
        cleanup.callback(shutil.rmtree, directory, ignore_errors=True)
        fleet = Fleet(programs_dir.resolve(), directory, cleanup)
        try:
            yield fleet
        except Exception:
            fleet.print_logs()
            raise
