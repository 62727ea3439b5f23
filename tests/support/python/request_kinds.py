"""Request ids that make the test service stream, or keep working after its caller disconnects."""

import time
import zlib

# "load-3-17-stream-5" gets 5 messages, each of which is a request "load-3-17-stream-5.N".
STREAM_MARKER = "-stream-"
STREAM_INTERVAL_SECONDS = 0.1

# Each layer works on such a request for ABANDONED_WORK_SECONDS, then forwards and abandons it.
ABANDONED_SUFFIX = "-abandoned"
ABANDONED_WORK_SECONDS = 1.5
# A service that was frozen drops the work this long after it was sent. abort_grace must be longer.
ABANDONED_DEADLINE_SECONDS = 2.5
# An abandoned request that continues once its node has swapped and opened, however long that takes.
CONTINUE_AFTER_SWAP_SUFFIX = "-outlasts-swap"


def encode_deadline() -> bytes:
    """Returns the body of an abandoned request. All processes share the monotonic clock."""
    return str(time.monotonic() + ABANDONED_DEADLINE_SECONDS).encode()


def is_abandoned_with_reset(request_id: str) -> bool:
    """Whether an HTTP client abandons the request with RST, or else with FIN."""
    return zlib.crc32(request_id.encode()) % 2 == 1
