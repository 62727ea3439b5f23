"""Sends steady load to a mesh's gateway, and records failures and mixed versions. No retries."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import itertools
import random
import threading
import zlib
from collections.abc import Iterator
from typing import Any, Self

import request_kinds
from mesh import Mesh

# Far larger than HAProxy's buffer, so HAProxy cannot retry it after a gate rejects it.
LARGE_BODY = random.Random(0).randbytes(1 << 20)
MAX_CONCURRENT_REQUESTS = 256


@dataclasses.dataclass(frozen=True)
class ClientProfile:
    body: bytes
    keeps_alive: bool
    interval_seconds: float
    message_count: int = 0  # If above 0, each response is a stream of that many messages.
    abandons_requests: bool = False  # The client disconnects before each response.
    # Each request has its own thread and connection, so that a hung service blocks no later one.
    is_concurrent: bool = False


@dataclasses.dataclass(frozen=True)
class Failure:
    request_id: str
    body_bytes: int
    latest_version: str
    error: str


class StreamError(Exception):
    """Its argument is the id of the missing message, and `__cause__` is the underlying error."""


CLIENT_PROFILES = [
    ClientProfile(b"", keeps_alive=True, interval_seconds=0.005),
    ClientProfile(b"small enough to retry", keeps_alive=True, interval_seconds=0.005),
    ClientProfile(b"", keeps_alive=False, interval_seconds=0.02),
    ClientProfile(LARGE_BODY, keeps_alive=True, interval_seconds=0.02),
]


class Load:
    """Runs one client thread for each profile, for the duration of a `with` block."""

    def __init__(self, mesh: Mesh, profiles: list[ClientProfile] = CLIENT_PROFILES) -> None:
        self.failures: list[Failure] = []
        self.mixed_responses: list[str] = []
        self.stream_count = 0
        self.abandoned_count = 0
        # Maps a request id to (profile index, version).
        self._successes: dict[str, tuple[int, str]] = {}
        self._seen_versions: set[tuple[int, str]] = set()  # The values of `_successes`.
        self._mesh = mesh
        self._profiles = profiles
        self._sequence = itertools.count()
        self._stop_requested = threading.Event()

    def __enter__(self) -> Self:
        self._stop_requested.clear()
        self._threads = [threading.Thread(target=self._run_client, args=(profile_index,))
                         for profile_index in range(len(self._profiles))]
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop_requested.set()
        for thread in self._threads:
            thread.join()

    @contextlib.contextmanager
    def pause(self) -> Iterator[None]:
        """Stops the clients and closes their connections for the duration of a `with` block."""
        self.__exit__()
        yield
        self.__enter__()

    @property
    def request_count(self) -> int:
        return len(self._successes) + len(self.failures) + len(self.mixed_responses)

    def wait_for_version(self, version: str) -> None:
        """Waits until every client has received a complete response from `version`."""
        expected = {(profile_index, version) for profile_index, profile in enumerate(self._profiles)
                    if not profile.abandons_requests}
        self._mesh.fleet.wait_until(lambda: expected <= self._seen_versions,
                                    f"all clients see {version}")

    def wait_for_more_responses(self) -> None:
        """Waits for as many further successful responses as there are clients."""
        expected = len(self._successes) + len(self._profiles)
        self._mesh.fleet.wait_until(lambda: len(self._successes) >= expected,
                                    "more requests succeed")

    def find_duplicate_executions(self) -> list[tuple[str, str]]:
        execution_counts = collections.Counter(
            (request_id, self._mesh.nodes[node].service_id)
            for node, event, request_id in self._mesh.read_journal()
            if event == "request" and request_id.startswith("load-"))
        unrecorded = (set(itertools.product(self._successes, self._mesh.service_ids))
                      - execution_counts.keys())
        assert not unrecorded, "the journal lacks requests that succeeded"
        return [execution for execution, count in execution_counts.items() if count > 1]

    def format_summary(self) -> str:
        large_count = sum(self._profiles[profile_index].body is LARGE_BODY
                          for profile_index, _ in self._successes.values())
        return (f"{len(self._successes)} succeeded ({large_count} of 1 MB) on "
                f"{len({version for _, version in self._seen_versions})} versions: "
                f"{len(self.failures)} failed, {len(self.mixed_responses)} mixed, "
                f"{len(self.find_duplicate_executions())} executed twice")

    def receive_stream(self, client: Any, request_id: str, profile_index: int,
                       message_count: int) -> None:
        """Checks each message as a request of client `profile_index`. Raises StreamError."""
        stream_id = f"{request_id}{request_kinds.STREAM_MARKER}{message_count}"
        message_ids: list[str] = []
        try:
            for hops in client.stream(stream_id):
                self._check_response(f"{stream_id}.{len(message_ids)}", profile_index, hops)
                message_ids.append(f"{stream_id}.{len(message_ids)}")
        except Exception as error:
            raise StreamError(f"{stream_id}.{len(message_ids)}") from error
        finally:
            self.stream_count += 1
            versions = {self._successes[message_id][1]
                        for message_id in message_ids if message_id in self._successes}
            if len(versions) > 1:
                self.mixed_responses.append(f"{stream_id}: its messages have {sorted(versions)}")

    def record_failure(self, request_id: str, body_bytes: int, error: BaseException) -> None:
        if isinstance(error, StreamError):
            request_id, error = str(error), error.__cause__ or error
        self._mesh.append_to_journal("client", "failure", request_id)
        self.failures.append(Failure(request_id, body_bytes, self._mesh.versions[-1], repr(error)))

    def _send_request(self, client: Any, request_id: str, profile_index: int) -> None:
        profile = self._profiles[profile_index]
        if profile.message_count:
            self.receive_stream(client, request_id, profile_index, profile.message_count)
        elif profile.abandons_requests:
            client.abandon(request_id + request_kinds.ABANDONED_SUFFIX,
                           request_kinds.encode_deadline())
            self.abandoned_count += 1
        else:
            self._check_response(request_id, profile_index, client.call(request_id, profile.body))

    def _run_concurrent_client(self, profile_index: int) -> None:
        def send_request(request_id: str) -> None:
            with contextlib.closing(self._mesh.transport.Client(self._mesh.gateway_port)) as client:
                try:
                    self._send_request(client, request_id, profile_index)
                except Exception as error:
                    self.record_failure(request_id, len(self._profiles[profile_index].body), error)

        with concurrent.futures.ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as pool:
            while not self._stop_requested.wait(self._profiles[profile_index].interval_seconds):
                pool.submit(send_request, f"load-{profile_index}-{next(self._sequence)}")

    def _run_client(self, profile_index: int) -> None:
        profile = self._profiles[profile_index]
        if profile.is_concurrent:
            return self._run_concurrent_client(profile_index)
        client = None
        for sequence in self._sequence:
            request_id = f"load-{profile_index}-{sequence}"
            client = client or self._mesh.transport.Client(self._mesh.gateway_port,
                                                           self._mesh.reconnect)
            keep_connection = profile.keeps_alive
            try:
                self._send_request(client, request_id, profile_index)
            except Exception as error:
                self.record_failure(request_id, len(profile.body), error)
                keep_connection = False
            is_stopping = self._stop_requested.wait(profile.interval_seconds)
            if is_stopping or not keep_connection:
                client.close()
                client = None
            if is_stopping:
                return

    def _check_response(self, request_id: str, profile_index: int,
                        hops: list[dict[str, Any]]) -> None:
        if [hop["service_id"] for hop in hops] != self._mesh.service_ids:
            raise ValueError(f"expected one hop from each layer and shard, got: {hops}")
        if {hop["checksum"] for hop in hops} != {zlib.crc32(self._profiles[profile_index].body)}:
            raise ValueError(f"the body's checksum differs: {hops}")
        versions = {version for hop in hops for version in hop["versions"]}
        if len(versions) > 1:
            self.mixed_responses.append(f"{request_id}: {hops}")
        else:
            self._successes[request_id] = (profile_index, versions.pop())
            self._seen_versions.add(self._successes[request_id])
