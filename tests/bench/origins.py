"""Sources for the data benchmarks: random files, and nginx and rsync serving them on loopback."""

import os
import random
import subprocess
from collections.abc import Callable
from pathlib import Path

from fleet import DATASET, HOST, Fleet, is_listening
from metrics import time_call
from nginx import start_nginx

MIB = 1 << 20
GIB = 1 << 30
NODE = "a-1"
# They differ, because an agent keeps the last version that has other content than the current one.
MINIMAL_VERSIONS = ("minimal", "minimal-2")

NGINX_DIRECTIVES = """
log_format bytes '$request_length $bytes_sent';
access_log access.log bytes buffer=64k flush=10ms;
sendfile on;
"""


def run_shell(script: str, directory: Path) -> str:
    return subprocess.run(["bash", "-eo", "pipefail", "-c", script], cwd=directory, check=True,
                          stdin=subprocess.DEVNULL, capture_output=True, text=True).stdout


def write_files(root: Path, count: int, total_bytes: int) -> list[Path]:
    """Writes `count` random files. More than 100 are spread over 100 directories."""
    paths = [root / (f"d{index % 100}/f{index}" if count > 100 else f"f{index}")
             for index in range(count)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for start in range(0, total_bytes // count, 16 * MIB):
                file.write(os.urandom(min(16 * MIB, total_bytes // count - start)))
    return paths


def mutate_files(paths: list[Path]) -> int:
    """Rewrites 1% of the 64 KiB blocks, and inserts 100 bytes near the start of up to 4 files.

    Returns the number of bytes that were rewritten or inserted.
    """
    changed_bytes = 0
    block_size = 64 << 10
    blocks = [(path, offset) for path in paths
              for offset in range(0, path.stat().st_size, block_size)]
    for path, offset in random.Random(1).sample(blocks, round(len(blocks) / 100)):
        with path.open("r+b") as file:
            file.seek(offset)
            changed_bytes += file.write(os.urandom(min(block_size, path.stat().st_size - offset)))
    for path in paths[:4]:
        old_path = path.rename(path.with_suffix(".old"))
        with old_path.open("rb") as old_file, path.open("wb") as new_file:
            new_file.write(old_file.read(1000))
            changed_bytes += new_file.write(os.urandom(100))
            while chunk := old_file.read(16 * MIB):
                new_file.write(chunk)
        old_path.unlink()
    return changed_bytes


class Origin:
    """An nginx that serves the directory `root`, and one agent that fetches from it."""

    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.root = fleet.directory / "www"
        self.root.mkdir()
        port = start_nginx(fleet, NGINX_DIRECTIVES, f"root {self.root};")
        self.url = f"http://{HOST}:{port}"
        fleet.start_dev_coordinator({"services": {"a": {}}, "min_capacity": "0%", "keep": 1,
                                     "max_size_change": False})
        self.agent_pid = fleet.start_agent(NODE, "--service", "a")
        fleet.wait_for_agents()
        self._version_count = 0
        for name in MINIMAL_VERSIONS:
            (self.root / name).mkdir()
            (self.root / name / name).touch()
            self.pack(name)

    def start_rsync(self) -> str:
        port = self.fleet.reserve_port()
        config_path = self.fleet.directory / "rsyncd.conf"
        owner_settings = f"uid = {os.getuid()}\ngid = {os.getgid()}\n" if os.getuid() == 0 else ""
        config_path.write_text(
            f"use chroot = no\nreverse lookup = no\nlog file = /dev/null\n{owner_settings}"
            f"[www]\npath = {self.root}\n")
        self.fleet.start("rsync", "rsync", "--daemon", "--no-detach", f"--address={HOST}",
                         f"--port={port}", f"--config={config_path}")
        self.fleet.wait_until(lambda: is_listening(port), "rsync listens")
        return f"rsync://{HOST}:{port}/www"

    def pack(self, name: str) -> None:
        self.fleet.run_lockstep("pack", self.root / name)

    def roll_out(self, name: str) -> float:
        """Rolls out the source `name`, and returns the command's run time in seconds."""
        self._version_count += 1
        return time_call(lambda: self.fleet.run_lockstep(
            "rollout", DATASET, "--version", self._version_count, "--from", f"a={self.url}/{name}",
            timeout=1800))

    def clear_node_data(self) -> None:
        """Rolls out empty versions until the agent has no local data to reuse."""
        for name in MINIMAL_VERSIONS:
            self.roll_out(name)
        directory = self.fleet.directory / NODE / DATASET
        self.fleet.wait_until(
            lambda: len(os.listdir(directory / "versions")) <= 2
            and not (directory / "trash").exists(), "old versions are gone")

    def measure_traffic(self, action: Callable[[], object]) -> int:
        """Returns the bytes that nginx received and sent during `action`, including headers."""
        log = self.fleet.directory / "access.log"

        def read_total_bytes() -> int:
            # nginx has one process, so once this request is in the log, all before it are.
            size = log.stat().st_size
            run_shell(f"curl --noproxy '*' -fsS {self.url}/minimal/minimal", self.root)
            self.fleet.wait_until(lambda: log.stat().st_size > size, "nginx logs")
            return sum(map(int, log.read_text().split()))

        before = read_total_bytes()
        action()
        return read_total_bytes() - before

    def check_same_content(self, name: str, copy_path: Path | None = None) -> None:
        copy_path = copy_path or self.fleet.get_current_link(NODE)
        run_shell(f"diff -rq -x lockstep.manifest {name} {copy_path}/", self.root)
