"""Measures the time from killing the leading coordinator to its successor's first grant."""

import re
import time

from deployment import SESSION_TIMEOUT_SECONDS, Deployment, LogTail
from ensemble import TICK_SECONDS

MAX_FAILOVER_SECONDS = SESSION_TIMEOUT_SECONDS + TICK_SECONDS + 1


def measure_failover(deployment: Deployment, leader: str, standby: str) -> list[float]:
    """Returns [seconds], or [] if the next grant belongs to a later rollout."""
    fleet = deployment.fleet
    leader_log, standby_log = (LogTail(fleet.get_log_path(leader)),
                               LogTail(fleet.get_log_path(standby)))
    leader_output = ""

    def find_first_grant() -> list[str]:
        nonlocal leader_output
        leader_output += leader_log.read()
        return re.findall(r"rolling out (\w+)\n.* has a slot for \1\n", leader_output, re.DOTALL)

    fleet.wait_until(find_first_grant, "a rollout has its first slot")
    kill_time = time.monotonic()
    fleet.kill(leader)
    version = _parse_granted_versions(leader_output + leader_log.read())[-1]
    granted_versions: list[str] = []

    def read_successor_grants() -> list[str]:
        granted_versions.extend(_parse_granted_versions(standby_log.read()))
        return granted_versions

    fleet.wait_until(read_successor_grants, f"{standby} grants a slot")
    seconds = time.monotonic() - kill_time
    fleet.restart(leader)
    return [seconds] if granted_versions[0] == version else []


def _parse_granted_versions(log: str) -> list[str]:
    return re.findall(r" has a slot for (\w+)\n", log)
