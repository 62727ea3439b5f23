"""A failed request is a violation unless it meets every condition of an exception."""

import unittest

from blue_green_classification import BlueGreenClassifier
from failure_classification import (EPISODE_BEGIN, EPISODE_END, PROCESS_KILLED, PROCESS_REPLACED,
                                    SWAP_STARTED, FailureClass, FailureClassifier)
from load import Failure
from mesh import GATEWAY, Node

NODES = {name: Node(name, name[0], ["b"] if name[0] == "a" else [], 0, 0, 0)
         for name in ("a-1", "a-2", "b-1", "b-2")}
INITIAL_ENTRIES = [f"{node} {hook} T1" for node in NODES for hook in ("reload", "undrain")]
BEGIN_ENTRY, END_ENTRY = f"drill {EPISODE_BEGIN} 1", f"drill {EPISODE_END} 1"
REQUEST_ENTRY, FAILURE_ENTRY = "a-1 request r", "client failure r"
GATE_REJECTION_ERROR = "RuntimeError(\"status 500 RuntimeError('status 425 ')\")"
BAD_GATEWAY_ERROR = "RuntimeError(\"status 500 RuntimeError('status 502 ')\")"
KILL_ENTRY, REPLACEMENT_ENTRY = f"b-1 {PROCESS_KILLED} T1", f"b-1 {PROCESS_REPLACED} T1"
LARGE_SIZE = 1 << 20


def classify(entries: list[str], partitioned_member: str = "a-1", body_bytes: int = 0,
             error: str = GATE_REJECTION_ERROR) -> FailureClass:
    classifier = FailureClassifier([tuple(entry.split()) for entry in INITIAL_ENTRIES + entries],
                                   NODES, {"1": {partitioned_member}})
    return classifier.classify(Failure("r", body_bytes, "T1", error))[0]


def classify_blue_green(entries: list[str], body_bytes: int = 0,
                        error: str = GATE_REJECTION_ERROR) -> FailureClass:
    """Every request in `entries` is on T1."""
    journal = [tuple(entry.split()) for entry in entries]
    versions = {(node, subject): "T1" for node, event, subject in journal if event == "request"}
    classifier = BlueGreenClassifier(journal, NODES, {}, versions)
    return classifier.classify(Failure("r", body_bytes, "T1", error))[0]


class FailureClassification(unittest.TestCase):
    def assert_violations(self, *failure_classes: FailureClass) -> None:
        self.assertEqual(list(failure_classes), len(failure_classes) * [FailureClass.VIOLATION])

    def test_a_request_that_cannot_be_retried(self) -> None:
        entries = [BEGIN_ENTRY, "b-1 drain T1", REQUEST_ENTRY, FAILURE_ENTRY, END_ENTRY]
        self.assertEqual(classify(entries, body_bytes=LARGE_SIZE), FailureClass.NOT_RETRIABLE)
        self.assert_violations(
            classify(entries, body_bytes=100),
            classify(entries, body_bytes=LARGE_SIZE, partitioned_member="a-2"),
            classify(entries, body_bytes=LARGE_SIZE,
                     error="RuntimeError('status 500 TimeoutError()')"),
            classify([BEGIN_ENTRY, "a-2 drain T1", REQUEST_ENTRY, FAILURE_ENTRY, END_ENTRY],
                     body_bytes=LARGE_SIZE),
            classify([BEGIN_ENTRY, "b-1 drain T1", END_ENTRY, REQUEST_ENTRY, FAILURE_ENTRY],
                     body_bytes=LARGE_SIZE),
            classify(["b-1 drain T1", REQUEST_ENTRY, FAILURE_ENTRY, BEGIN_ENTRY, END_ENTRY],
                     body_bytes=LARGE_SIZE))

    def test_a_callee_must_have_closed_within_the_episode(self) -> None:
        entries = [BEGIN_ENTRY, REQUEST_ENTRY, FAILURE_ENTRY, END_ENTRY, "b-1 drain T1"]
        self.assert_violations(classify(entries, body_bytes=LARGE_SIZE))
        entries.insert(3, f"drill {SWAP_STARTED} b-1")
        self.assertEqual(classify(entries, body_bytes=LARGE_SIZE), FailureClass.NOT_RETRIABLE)

    def test_a_caller_with_a_stale_version(self) -> None:
        swap_entries = ["b-1 drain T1", "b-1 reload T2", "b-1 undrain T2"]
        entries = [BEGIN_ENTRY, *swap_entries, "b-2 drain T1", REQUEST_ENTRY, FAILURE_ENTRY,
                   END_ENTRY]
        self.assertEqual(classify(entries), FailureClass.STALE_CALLER)
        self.assertEqual(classify([BEGIN_ENTRY, *swap_entries, REQUEST_ENTRY, FAILURE_ENTRY,
                                   "b-2 drain T1", END_ENTRY]),
                         FailureClass.STALE_CALLER)
        self.assert_violations(
            classify(entries, partitioned_member=GATEWAY),
            classify([BEGIN_ENTRY, *swap_entries, REQUEST_ENTRY, FAILURE_ENTRY, "b-2 request s",
                      "b-2 drain T1", END_ENTRY]))

    def test_a_large_request_whose_connection_is_closed(self) -> None:
        entries = [BEGIN_ENTRY, "a-1 drain T1", FAILURE_ENTRY, END_ENTRY]
        disconnect_error = "RemoteDisconnected('Remote end closed connection without response')"
        self.assertEqual(classify(entries, GATEWAY, LARGE_SIZE, disconnect_error),
                         FailureClass.NOT_RETRIABLE)
        self.assert_violations(
            classify(entries, GATEWAY, 100, disconnect_error),
            classify(entries, "a-2", LARGE_SIZE, disconnect_error),
            classify([BEGIN_ENTRY, FAILURE_ENTRY, END_ENTRY], GATEWAY, LARGE_SIZE,
                     disconnect_error),
            classify([BEGIN_ENTRY, "a-1 drain T1", "a-2 request r", FAILURE_ENTRY, END_ENTRY],
                     GATEWAY, LARGE_SIZE, disconnect_error))

    def test_a_request_that_a_killed_process_had(self) -> None:
        entries = [REQUEST_ENTRY, KILL_ENTRY, FAILURE_ENTRY]
        self.assertEqual(classify_blue_green(entries, error=BAD_GATEWAY_ERROR),
                         FailureClass.KILLED_PROCESS)
        self.assert_violations(
            classify_blue_green(entries, error="TimeoutError()"),
            *(classify_blue_green(other_entries, error=BAD_GATEWAY_ERROR) for other_entries in (
                [REQUEST_ENTRY, FAILURE_ENTRY, KILL_ENTRY],
                [KILL_ENTRY, REPLACEMENT_ENTRY, REQUEST_ENTRY, FAILURE_ENTRY],
                [REQUEST_ENTRY, f"b-1 {PROCESS_KILLED} T2", FAILURE_ENTRY],
                [REQUEST_ENTRY, f"a-2 {PROCESS_KILLED} T1", FAILURE_ENTRY])))

    def test_a_request_that_only_a_killed_process_could_serve(self) -> None:
        entries = [KILL_ENTRY, REQUEST_ENTRY, FAILURE_ENTRY]
        entries_with_replica = ["b-2 request q", *entries, "b-2 request s"]
        self.assertEqual([classify_blue_green(entries),
                          classify_blue_green(entries_with_replica, LARGE_SIZE)],
                         2 * [FailureClass.KILLED_PROCESS])
        self.assert_violations(
            classify_blue_green(entries_with_replica),
            classify_blue_green([f"a-1 {PROCESS_KILLED} T1", FAILURE_ENTRY],
                                error="RuntimeError('status 503 ')"))

    def test_a_refusal_at_the_gateway(self) -> None:
        entries = [BEGIN_ENTRY, "a-1 drain T1", "a-2 drain T1", FAILURE_ENTRY, END_ENTRY]
        rejection_error = "RuntimeError('status 503 ')"
        self.assertEqual(classify(entries, GATEWAY, LARGE_SIZE, rejection_error),
                         FailureClass.NOT_RETRIABLE)
        self.assert_violations(
            classify(entries, GATEWAY, 0, rejection_error),
            classify(entries, GATEWAY, LARGE_SIZE, "RuntimeError('status 503 lockstep: no route')"))
