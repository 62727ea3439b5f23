"""A stream that only a swap can end. It must keep one version, and end at drain_timeout."""

import contextlib
import itertools
import time

import request_kinds
from deployment import DRAIN_TIMEOUT_SECONDS, Deployment, LogTail
from fleet import TIMEOUT_SECONDS, get_agent_name
from load import Load, StreamError

MESSAGE_COUNT = int(TIMEOUT_SECONDS / request_kinds.STREAM_INTERVAL_SECONDS)
_stream_numbers = itertools.count()


def receive_until_closed(deployment: Deployment, load: Load) -> None:
    """Records a failed request unless the stream's own node closes it at drain_timeout."""
    mesh = deployment.mesh
    logs = {node: LogTail(deployment.fleet.get_log_path(get_agent_name(node)))
            for node in mesh.nodes}
    request_id = f"load-endless-{next(_stream_numbers)}"
    start_time = time.monotonic()
    try:
        with contextlib.closing(mesh.transport.Client(mesh.gateway_port)) as client:
            load.receive_stream(client, request_id, 0, MESSAGE_COUNT)
    except StreamError as error:
        node = next((actor for actor, _, subject in mesh.read_journal()
                     if subject.startswith(request_id + request_kinds.STREAM_MARKER)), None)
        # A RuntimeError is an error that the service itself sent.
        was_terminated = (not isinstance(error.__cause__, RuntimeError | TimeoutError)
                          and time.monotonic() - start_time >= DRAIN_TIMEOUT_SECONDS)
        if not (was_terminated and node and "outlasted drain_timeout" in logs[node].read()):
            load.record_failure(request_id, 0, error)
    else:
        raise RuntimeError(f"no swap closed the stream {request_id} in {TIMEOUT_SECONDS} seconds")
