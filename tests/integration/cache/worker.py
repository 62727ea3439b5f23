"""Drives worker.cc. Keys and values are Latin-1 strings, one character for each byte."""

import json
import select
import subprocess
from typing import Any

from fleet import TIMEOUT_SECONDS, wait_until
from sandbox import ChildProcess, Sandbox


class WorkerError(RuntimeError):
    """Its message has the form "FAULT: message"."""


def _unwrap_result(response: dict[str, Any]) -> Any:
    if "error" in response:
        raise WorkerError(f"{response['fault']}: {response['error']}")
    return response["result"]


class Worker(ChildProcess):
    def __init__(self, sandbox: Sandbox, **settings: object) -> None:
        self.process = sandbox.cleanup.enter_context(
            subprocess.Popen([sandbox.build_dir / "tests/cache_worker", json.dumps(settings)],
                             stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        sandbox.cleanup.callback(self.kill)

    def __call__(self, *request: object) -> Any:
        requests, responses = self.process.stdin, self.process.stdout
        assert requests and responses
        requests.write(json.dumps(request).encode() + b"\n")
        requests.flush()
        if not select.select([responses], [], [], 4 * TIMEOUT_SECONDS)[0]:
            raise TimeoutError(f"no response to {request[0]}")
        line = responses.readline()
        if not line:
            raise RuntimeError(f"the worker exited with code {self.process.wait()}")
        return _unwrap_result(json.loads(line))

    def spawn(self, *request: object, threads: int = 1) -> None:
        self("spawn", threads, request)

    def join(self) -> list[Any]:
        return [_unwrap_result(response) for response in self("join")]

    def block_at(self, breakpoint_name: str, *request: object) -> None:
        """Arms `breakpoint_name`, starts `request` if given, and waits for a thread to hit it."""
        self("arm", breakpoint_name)
        if request:
            self.spawn(*request)
        wait_until(lambda: self("is_hit", breakpoint_name),
                   f"a thread is blocked at {breakpoint_name}")

    def unblock_and_join(self, breakpoint_name: str) -> list[Any]:
        self("open", breakpoint_name)
        return self.join()

    def get_counter(self, counter: str) -> int:
        return int(self("counters")[counter])
