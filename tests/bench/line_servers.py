"""Runs line servers: benchmark processes that reply to each input line with a line of integers."""

import contextlib
import os
import subprocess
from collections.abc import Callable, Iterator

from fleet import HOST, Fleet

JARS = ("curator-client", "curator-framework", "curator-recipes", "guava", "slf4j-nop", "zookeeper")

QueryFunction = Callable[[str], list[int]]


@contextlib.contextmanager
def run_line_server(command: list[object]) -> Iterator[QueryFunction]:
    with subprocess.Popen([str(argument) for argument in command], stdin=subprocess.PIPE,
                          stdout=subprocess.PIPE, text=True) as process:
        def query(request: str) -> list[int]:
            assert process.stdin and process.stdout
            print(request, file=process.stdin, flush=True)
            response = process.stdout.readline()
            if not response:
                raise RuntimeError(f"{command[0]} exited")
            return [int(field) for field in response.split()]

        try:
            yield query
        finally:
            process.kill()


def build_curator_command(fleet: Fleet, mode: str) -> list[object]:
    # Avoids a DNS lookup of the local host name for each session.
    (fleet.directory / "hosts").write_text(f"{HOST} localhost {os.uname().nodename}\n")
    return ["java", "-XX:+UseSerialGC", f"-Djdk.net.hosts.file={fleet.directory / 'hosts'}",
            "-Dzookeeper.sasl.client=false",
            "-cp", ":".join(f"/usr/share/java/{jar}.jar" for jar in JARS),
            os.path.join(os.path.dirname(__file__), "CuratorBaseline.java"),
            fleet.zookeeper_address, mode]
