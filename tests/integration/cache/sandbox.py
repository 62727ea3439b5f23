"""Child processes that a test can kill, pause and restart. All are killed when it ends."""

import atexit
import contextlib
import os
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

from fleet import Fleet, run_fleet, start_process, wait_until


class Sandbox:
    def __init__(self, build_dir: Path, fleet: Fleet, cleanup: contextlib.ExitStack) -> None:
        self.build_dir = build_dir
        self.fleet = fleet
        self.cleanup = cleanup
        self._directory_count = 0

    def create_directory(self) -> Path:
        self._directory_count += 1
        directory = self.fleet.directory / str(self._directory_count)
        directory.mkdir()
        return directory


@contextlib.contextmanager
def create_sandbox(build_dir: Path) -> Iterator[Sandbox]:
    # A killed process would leave libmongoc's counters in /dev/shm, and a later one would warn.
    os.environ["MONGOC_DISABLE_SHM"] = "1"
    with contextlib.ExitStack() as cleanup:
        # unittest runs no cleanups after an interrupt.
        atexit.register(cleanup.close)
        fleet = cleanup.enter_context(run_fleet(build_dir / "bin"))
        yield Sandbox(build_dir.resolve(), fleet, cleanup)


class ChildProcess:
    process: subprocess.Popen[bytes]

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        def is_stopped() -> bool:
            status_paths = Path(f"/proc/{self.process.pid}/task").glob("*/status")
            with contextlib.suppress(FileNotFoundError, ProcessLookupError):
                return all("\nState:\tT" in path.read_text() for path in status_paths)
            return False

        self.process.send_signal(signal.SIGSTOP)
        try:
            wait_until(is_stopped, "the process has stopped")
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)


class Server(ChildProcess):
    """Has its own directory and port. A subclass implements get_command() and is_ready()."""

    def __init__(self, sandbox: Sandbox) -> None:
        self.directory = sandbox.create_directory()
        self.port = sandbox.fleet.reserve_port()
        self._cleanup = sandbox.cleanup

    def get_command(self) -> list[object]:
        raise NotImplementedError

    def is_ready(self) -> bool:
        raise NotImplementedError

    def start(self) -> None:
        log_path = self.directory / "log"
        self.process = start_process(self.get_command(), log_path, self.directory)
        self._cleanup.callback(self.kill)

        def has_started() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(
                    f"{self.get_command()[0]} exited:\n{log_path.read_text()[-2000:]}")
            return self.is_ready()

        wait_until(has_started, f"{self.get_command()[0]} is ready")
