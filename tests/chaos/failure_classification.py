"""Classifies each failed request as an exception to the guarantees, or as a violation.

The input is the journal, which orders every server's requests and hooks, the clients' failures,
and the start and end of each episode. A failure that the journal does not explain is a violation.
"""

import dataclasses
import enum
import re

from load import Failure
from mesh import GATEWAY, Node

# A body that HAProxy's buffer cannot hold is never sent twice.
HAPROXY_BUFFER_BYTES = 60000
EPISODE_BEGIN, EPISODE_END = "episode-begins", "episode-ends"
SWAP_STARTED = "swap-started"
PROCESS_KILLED, PROCESS_REPLACED = "process-killed", "process-replaced"

JournalEntry = tuple[str, ...]


class FailureClass(enum.Enum):
    VIOLATION = "failed"
    NOT_RETRIABLE = "not_retriable_from_cut_off_caller"
    STALE_CALLER = "admitted_by_cut_off_node_left_behind"
    KILLED_PROCESS = "needed_a_killed_process"  # See blue_green_classification.py.


@dataclasses.dataclass(frozen=True)
class FailureClassifier:
    journal: list[JournalEntry]
    nodes: dict[str, Node]
    partitioned_members: dict[str, set[str]]  # By episode: who was cut off from ZooKeeper.

    def classify(self, failure: Failure) -> tuple[FailureClass, str]:
        """Returns the class of `failure`, and the reason for it as text."""
        failure_index, execution_indices = self._find_executions(failure)
        caller, call_index = self._find_caller(failure_index, execution_indices)
        episode, begin_index, end_index = self._find_episode(call_index)
        context = f"at {caller}, in {f'episode {episode}' if episode else 'no episode'}"
        if caller not in self.partitioned_members.get(episode, ()):
            return FailureClass.VIOLATION, f"{context}, which was not cut off"
        if not is_gate_rejection(failure, caller):
            return FailureClass.VIOLATION, f"{context}, and not by a gate's refusal"

        callees = self._list_callees(caller)
        # The drain hook runs after the gate has closed, so it may follow the refusal. After
        # abort_grace it may follow the episode too, but then the swap started within the episode.
        closed_nodes = {subject if event == SWAP_STARTED else actor
                        for actor, event, subject in self.journal[begin_index:end_index]
                        if event in ("drain", SWAP_STARTED)}
        if not closed_nodes.intersection(callees):
            return FailureClass.VIOLATION, f"{context}, though none of its callees closed"
        if execution_indices:
            version = self._get_loaded_version(caller, call_index)
            serving_callees = [node for node in callees
                               if self._serves_throughout(node, version, call_index, failure_index)]
            if not serving_callees:
                return FailureClass.STALE_CALLER, f"{context}, whose callees had left {version}"
            context += f", while {', '.join(serving_callees)} served {version}"
        if failure.body_bytes > HAPROXY_BUFFER_BYTES:
            return FailureClass.NOT_RETRIABLE, f"{context}, with {failure.body_bytes} bytes"
        return FailureClass.VIOLATION, f"{context}, though it could have been retried"

    def _find_executions(self, failure: Failure) -> tuple[int, list[int]]:
        """Returns the journal index of `failure`, and those of its request's earlier executions."""
        failure_index = self.journal.index(("client", "failure", failure.request_id))
        return failure_index, [index for index, entry in enumerate(self.journal[:failure_index])
                               if entry[1:] == ("request", failure.request_id)]

    def _find_caller(self, failure_index: int, execution_indices: list[int]) -> tuple[str, int]:
        """Returns the member whose call failed, and the journal index of that call."""
        # The last node that executed the request is the one whose call failed.
        return ((self.journal[execution_indices[-1]][0], execution_indices[-1])
                if execution_indices else (GATEWAY, failure_index))

    def _list_callees(self, caller: str) -> list[str]:
        service_ids = ([next(iter(self.nodes.values())).service_id] if caller == GATEWAY
                       else self.nodes[caller].callees)
        return [node.name for node in self.nodes.values() if node.service_id in service_ids]

    def _find_episode(self, journal_index: int) -> tuple[str, int, int]:
        """Returns the episode's name and journal range. The name is empty between episodes."""
        boundaries = [(index, entry) for index, entry in enumerate(self.journal)
                      if entry[1] in (EPISODE_BEGIN, EPISODE_END)]
        begin_index, (_, event, name) = max((boundary for boundary in boundaries
                                             if boundary[0] < journal_index),
                                            default=(0, ("", EPISODE_END, "")))
        end_index = min((index for index, _ in boundaries if index > journal_index),
                        default=len(self.journal))
        return name if event == EPISODE_BEGIN else "", begin_index, end_index

    def _get_loaded_version(self, node: str, journal_index: int) -> str:
        return next(subject for actor, event, subject in reversed(self.journal[:journal_index])
                    if (actor, event) == (node, "reload"))

    def _serves_throughout(self, node: str, version: str, start_index: int, end_index: int) -> bool:
        """Whether `node` was open on `version` from `start_index` to `end_index` of the journal.

        A closed gate admits nothing, so a later request shows that the gate was open.
        """
        node_events = [(index, event, subject)
                       for index, (actor, event, subject) in enumerate(self.journal)
                       if actor == node]
        hook_events = [(event, subject) for index, event, subject in node_events
                       if index < start_index and event != "request"]
        if hook_events[-1] != ("undrain", version):
            return False
        next_event = next((event for index, event, _ in node_events if index > end_index),
                          "request")
        return next_event != "drain" and not any(
            start_index < index < end_index and event == "drain" for index, event, _ in node_events)


def is_gate_rejection(failure: Failure, caller: str) -> bool:
    """Each server wraps its callee's error. The gateway turns a refusal into a bare 503."""
    statuses = re.findall(r"status (\d+) ", failure.error)
    # A gate refuses before it has read a large body, and the caller's HAProxy, which is still
    # sending, then sometimes closes the connection or forwards the refusal unchanged.
    if failure.body_bytes > HAPROXY_BUFFER_BYTES and (
            "RemoteDisconnected" in failure.error or statuses == ["425"]):
        return True
    return (statuses[-1:] == ["503" if caller == GATEWAY else "425"]
            and "lockstep:" not in failure.error and "<html>" not in failure.error)
