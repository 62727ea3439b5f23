"""A child of this process's memory cgroup, for cgroup v1 and v2."""

import contextlib
import errno
import re
import tempfile
import unittest
from pathlib import Path

from fleet import wait_until

CGROUP_ROOT = Path("/sys/fs/cgroup")


class MemoryCgroup:
    def __init__(self, directory, is_v1):
        self._directory = directory
        self.limit_path = directory / ("memory.limit_in_bytes" if is_v1 else "memory.max")
        self.swap_path = directory / ("memory.swappiness" if is_v1 else "memory.swap.max")
        self._events_path = directory / ("memory.oom_control" if is_v1 else "memory.events")
        # A command prefix that runs its arguments in the cgroup.
        self.launcher = ["sh", "-c", 'echo $$ >"$0" && exec "$@"', directory / "cgroup.procs"]

    def set_limit(self, limit_bytes):
        self.limit_path.write_text(str(limit_bytes))

    def count_oom_kills(self):
        return int(re.search(r"^oom_kill (\d+)$", self._events_path.read_text(), re.MULTILINE)[1])

    def try_remove(self):
        """Returns False while the cgroup has a process."""
        try:
            self._directory.rmdir()
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
        return not self._directory.exists()


@contextlib.contextmanager
def create_memory_cgroup(limit_bytes):
    """Raises SkipTest if it cannot create one. Stop its processes before the block ends."""
    entries = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    paths = {controllers: path.lstrip("/") for _, controllers, path in entries}
    is_v1 = "memory" in paths
    parent = CGROUP_ROOT / "memory" / paths["memory"] if is_v1 else CGROUP_ROOT / paths.get("", "")
    try:
        cgroup = MemoryCgroup(Path(tempfile.mkdtemp(prefix="lockstep-test-", dir=parent)), is_v1)
    except OSError as error:
        raise unittest.SkipTest(f"cannot create a cgroup in {parent}: {error.strerror}") from error
    try:
        if not cgroup.limit_path.exists():
            raise unittest.SkipTest(f"the children of {parent} have no memory controller")
        cgroup.set_limit(limit_bytes)
        if cgroup.swap_path.exists():
            cgroup.swap_path.write_text("0")
        yield cgroup
    finally:
        wait_until(cgroup.try_remove, "the cgroup has no process")
