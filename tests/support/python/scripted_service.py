"""An HTTP service whose data sets its error rate and latency, and a load generator for it.

Usage: scripted_service.py serve PORT DATA_FILE JOURNAL [CALL_PORT]
       scripted_service.py load PORT REQUESTS_PER_SECOND

DATA_FILE has a JSON object with version, error_rate, latency_seconds and error_kind ("status" or
"header"). The service reads it at its start and on POST /reload, and appends "VERSION TIME" to
JOURNAL at its first request on each version.
"""

import asyncio
import contextlib
import json
import random
import sys
import time
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
HEADER_END = b"\r\n\r\n"

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Client:
    """Sends GET requests on a pool of connections."""

    def __init__(self, port: int) -> None:
        self._port = port
        self._idle_connections: list[Connection] = []

    async def send_request(self) -> int:
        """Returns 502 if there is no response."""
        try:
            reader, writer = (self._idle_connections.pop() if self._idle_connections
                              else await asyncio.open_connection(HOST, self._port))
            writer.write(b"GET / HTTP/1.1\r\nHost: test" + HEADER_END)
            header = (await reader.readuntil(HEADER_END)).lower()
        except (OSError, asyncio.IncompleteReadError):
            return 502
        if b"content-length: 0\r\n" in header and b"connection: close" not in header:
            self._idle_connections.append((reader, writer))
        else:
            writer.close()
        return int(header.split()[1])


class Service:
    def __init__(self, data_path: Path, journal_path: Path, callee: Client | None) -> None:
        self._data_path = data_path
        self._journal_path = journal_path
        self._callee = callee
        self._data: dict[str, Any] = json.loads(data_path.read_text()) if data_path.exists() else {}
        self._has_served = False

    async def handle_connection(self, reader: asyncio.StreamReader,
                                writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while True:
                status, extra_header = await self._respond(await reader.readuntil(HEADER_END))
                writer.write(f"HTTP/1.1 {status} Test\r\n{extra_header}"
                             "Content-Length: 0\r\n\r\n".encode())

    async def _respond(self, request: bytes) -> tuple[int, str]:
        if request.split()[1] == b"/reload":
            self._data, self._has_served = json.loads(self._data_path.read_text()), False
            return 200, ""
        if not self._has_served:
            self._has_served = True
            with self._journal_path.open("a") as journal:
                journal.write(f"{self._data['version']} {time.time()}\n")
        await asyncio.sleep(self._data["latency_seconds"])
        status = await self._callee.send_request() if self._callee else 200
        if random.random() >= self._data["error_rate"]:
            return status, ""
        is_header = self._data["error_kind"] == "header"
        return (200, "Lockstep-Result: error\r\n") if is_header else (500, "")


async def serve(port: str, data_path: str, journal_path: str, call_port: str = "") -> None:
    service = Service(Path(data_path), Path(journal_path),
                      Client(int(call_port)) if call_port else None)
    await (await asyncio.start_server(service.handle_connection, HOST, int(port))).serve_forever()


async def send_load(port: str, requests_per_second: str) -> None:
    """The rate does not depend on the responses."""
    client = Client(int(port))
    next_time = time.monotonic()
    async with asyncio.TaskGroup() as requests:
        while True:
            requests.create_task(client.send_request())
            next_time += 1 / float(requests_per_second)
            await asyncio.sleep(next_time - time.monotonic())


if __name__ == "__main__":
    asyncio.run(serve(*sys.argv[2:]) if sys.argv[1] == "serve" else send_load(*sys.argv[2:]))
