"""Classifies the failed requests of a blue-green drill, in which processes are killed too."""

import dataclasses
import re

from failure_classification import (HAPROXY_BUFFER_BYTES, PROCESS_KILLED, PROCESS_REPLACED,
                                    FailureClass, FailureClassifier, is_gate_rejection)
from load import Failure
from mesh import GATEWAY

# A truncated stream raises JSONDecodeError or IncompleteRead.
BROKEN_CONNECTION_ERROR = re.compile(
    "status 502 |RemoteDisconnected|ConnectionResetError|BrokenPipeError|IncompleteRead"
    "|JSONDecodeError")


@dataclasses.dataclass(frozen=True)
class BlueGreenClassifier(FailureClassifier):
    request_versions: dict[tuple[str, str], str]  # By (node, request id).

    def classify(self, failure: Failure) -> tuple[FailureClass, str]:
        failure_index, execution_indices = self._find_executions(failure)
        caller, call_index = self._find_caller(failure_index, execution_indices)
        # A request that no service executed may have had any version.
        version = self._get_loaded_version(caller, call_index) if execution_indices else None
        killed_nodes = self._find_killed_nodes(version, min(execution_indices, default=call_index),
                                               failure_index)
        callees = self._list_callees(caller)
        executors = [self.journal[index][0] for index in execution_indices]
        # A process that is killed before it reads a request leaves no journal entry for it.
        if BROKEN_CONNECTION_ERROR.search(failure.error) and (
                holders := killed_nodes.intersection([*executors, *callees])):
            return FailureClass.KILLED_PROCESS, f"at {caller}, with {min(holders)} killed"
        is_unserved = is_gate_rejection(failure, caller) or "status 503 " in failure.error
        if is_unserved and (killed_callees := killed_nodes.intersection(callees)):
            context = f"at {caller}, with {min(killed_callees)} killed"
            if failure.body_bytes > HAPROXY_BUFFER_BYTES:
                return FailureClass.KILLED_PROCESS, f"{context} and {failure.body_bytes} bytes"
            if not any(caller == GATEWAY
                       or self._serves_throughout(node, str(version), call_index, failure_index)
                       for node in set(callees) - killed_callees):
                return FailureClass.KILLED_PROCESS, f"{context} and no other callee"
        return super().classify(failure)

    def _find_killed_nodes(self, version: str | None, start_index: int, end_index: int) -> set[str]:
        """Returns the nodes whose process for `version` was down at any index of the range."""
        outages = set()
        for index, (node, event, subject) in enumerate(self.journal[:end_index]):
            if event == PROCESS_KILLED and version in (None, subject):
                outages.add((node, subject))
            elif event == PROCESS_REPLACED and index < start_index:
                outages.discard((node, subject))
        return {node for node, _ in outages}

    def _get_loaded_version(self, node: str, journal_index: int) -> str:
        """Returns the version of the request at `journal_index`, or "" if a kill preceded that."""
        return self.request_versions.get((node, self.journal[journal_index][2]), "")

    def _serves_throughout(self, node: str, version: str, start_index: int, end_index: int) -> bool:
        """Whether one process of `node` had requests on `version` before and after the range."""
        has_served = False
        for index, (actor, event, subject) in enumerate(self.journal):
            if actor != node:
                continue
            if (event, subject) == ("start", version):
                has_served = False
            elif event == "request" and self.request_versions.get((node, subject)) == version:
                if index > end_index:
                    return has_served
                has_served = has_served or index < start_index
        return False
