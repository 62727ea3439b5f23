"""Generates episodes from a seed. An episode is a set of overlapping faults, then a recovery."""

import dataclasses
import enum
import itertools
import random
from collections.abc import Iterator

from deployment import ABSENT_GRACE_SECONDS, SESSION_TIMEOUT_SECONDS
from mesh import GATEWAY
from phase_kills import KILL_CASES, Victim

# These roles are resolved to process names at the start of each episode.
LEADING_COORDINATOR, STANDBY_COORDINATOR = "leading coordinator", "standby coordinator"
ZOOKEEPER_LEADER, FOLLOWER, OTHER_FOLLOWER = SERVER_ROLES = (
    "ZooKeeper's leader", "one follower", "the other follower")

SHORT_SECONDS_RANGE = (0.2, SESSION_TIMEOUT_SECONDS / 2)
LONG_SECONDS_RANGE = (SESSION_TIMEOUT_SECONDS + 1,
                      SESSION_TIMEOUT_SECONDS + ABSENT_GRACE_SECONDS + 3)
ANY_SECONDS_RANGE = (SHORT_SECONDS_RANGE[0], LONG_SECONDS_RANGE[1])
# Two health checks time out in about 10 seconds, and the node then leaves the routes.
LONG_HANG_SECONDS_RANGE = (11, 14)
MAX_CONCURRENT_FAULTS = 5
MAX_START_DELAY_SECONDS = 1.5


class Action(enum.Enum):
    KILL = enum.auto()
    FREEZE = enum.auto()
    PARTITION = enum.auto()  # From all ZooKeeper servers.
    PARTITION_PAIR = enum.auto()  # Between two ZooKeeper servers.
    RESET_CONNECTIONS = enum.auto()
    HANG_SERVICE = enum.auto()
    ENDLESS_STREAM = enum.auto()
    FAILOVER = enum.auto()
    RESTART_WITHOUT_ZOOKEEPER = enum.auto()
    KILL_IN_PHASE = enum.auto()


@dataclasses.dataclass(frozen=True)
class FaultKind:
    name: str
    action: Action
    target_choices: list[tuple[str, ...]]  # Each fault picks one of these at random.
    seconds_range: tuple[float, float]
    kill_case: tuple[Victim, str] | None = None  # The victim and the phase of KILL_IN_PHASE.


@dataclasses.dataclass(frozen=True)
class Fault:
    kind: str
    action: Action
    targets: tuple[str, ...]
    start_delay_seconds: float
    seconds: float
    kill_case: tuple[Victim, str] | None

    def __str__(self) -> str:
        if not self.targets:
            return self.kind
        return f"{self.kind} ({', '.join(self.targets)}; {self.seconds:.1f} s)"


def generate_episodes(seed: int, fault_count: int, nodes: list[str],
                      is_blue_green: bool) -> list[list[Fault]]:
    episodes: list[list[Fault]] = []
    for episode in _generate_forever(random.Random(seed), nodes, is_blue_green):
        if fault_count == 0:
            break
        episodes.append(episode[:fault_count])
        fault_count -= len(episodes[-1])
    return episodes


def _generate_forever(rng: random.Random, nodes: list[str],
                      is_blue_green: bool) -> Iterator[list[Fault]]:
    """Cycles through all fault kinds, so that each is covered whatever the seed."""
    def create_fault(kind: FaultKind) -> Fault:
        return Fault(kind.name, kind.action, rng.choice(kind.target_choices),
                     rng.uniform(0, MAX_START_DELAY_SECONDS), rng.uniform(*kind.seconds_range),
                     kind.kill_case)

    # The gateway has twice the weight, because every request passes through it.
    agent_faults = _list_process_faults("agent",
                                        [(member,) for member in [*nodes, GATEWAY, GATEWAY]])
    coordinator_faults = _list_process_faults(
        "coordinator", [(LEADING_COORDINATOR,), (LEADING_COORDINATOR,), (STANDBY_COORDINATOR,)])
    service_faults = [
        FaultKind(f"service hung {name}", Action.HANG_SERVICE, [(node,) for node in nodes],
                  duration_range)
        for name, duration_range in (("briefly", SHORT_SECONDS_RANGE),
                                     ("past its health checks", LONG_HANG_SECONDS_RANGE))]
    stream_fault = FaultKind("stream outlasts drain_timeout", Action.ENDLESS_STREAM, [()], (0, 0))
    phase_faults = [FaultKind(f"{victim} killed in phase {phase}", Action.KILL_IN_PHASE,
                              [(node,) for node in nodes], ANY_SECONDS_RANGE, (victim, phase))
                    for victim, phase in KILL_CASES if is_blue_green]
    while True:
        # These wait for a phase, so they run without the faults that stop rollouts.
        yield from _group_into_episodes(rng, [create_fault(kind) for kind in phase_faults])
        # These two take measurements, so each runs without other faults.
        yield [create_fault(FaultKind("leading coordinator killed in mid-rollout", Action.FAILOVER,
                                      [(LEADING_COORDINATOR, STANDBY_COORDINATOR)], (0, 0)))]
        yield [create_fault(FaultKind("node and gateway restarted without ZooKeeper",
                                      Action.RESTART_WITHOUT_ZOOKEEPER,
                                      [(node,) for node in nodes], SHORT_SECONDS_RANGE))]
        yield from _group_into_episodes(rng, [
            create_fault(kind)
            for kind in agent_faults + coordinator_faults + _list_server_faults() + service_faults])
        # With ZooKeeper and the coordinators healthy, rollouts continue without the targets.
        yield from _group_into_episodes(
            rng, [create_fault(kind) for kind in [*agent_faults, *service_faults, stream_fault]])


def _group_into_episodes(rng: random.Random, remaining: list[Fault]) -> Iterator[list[Fault]]:
    rng.shuffle(remaining)
    while remaining:
        episode: list[Fault] = []
        max_fault_count = rng.randint(2, MAX_CONCURRENT_FAULTS)
        for fault in remaining.copy():
            used_targets = {target for other in episode for target in other.targets}
            if len(episode) < max_fault_count and used_targets.isdisjoint(fault.targets):
                episode.append(fault)
                remaining.remove(fault)
        yield episode


def _list_process_faults(program: str, targets: list[tuple[str, ...]]) -> list[FaultKind]:
    return [FaultKind(f"{program} killed", Action.KILL, targets, ANY_SECONDS_RANGE),
            FaultKind(f"{program} frozen briefly", Action.FREEZE, targets, SHORT_SECONDS_RANGE),
            FaultKind(f"{program} frozen past its session", Action.FREEZE, targets,
                      LONG_SECONDS_RANGE),
            FaultKind(f"{program} cut off from ZooKeeper", Action.PARTITION, targets,
                      ANY_SECONDS_RANGE),
            FaultKind(f"{program}'s connections reset", Action.RESET_CONNECTIONS, targets,
                      SHORT_SECONDS_RANGE)]


def _list_server_faults() -> list[FaultKind]:
    servers: list[tuple[str, ...]] = [(role,) for role in SERVER_ROLES]
    pairs: list[tuple[str, ...]] = list(itertools.combinations(SERVER_ROLES, 2))
    return [
        FaultKind("ZooKeeper follower killed", Action.KILL, servers[1:], ANY_SECONDS_RANGE),
        FaultKind("ZooKeeper leader killed", Action.KILL, servers[:1], ANY_SECONDS_RANGE),
        FaultKind("ZooKeeper server frozen briefly", Action.FREEZE, servers, SHORT_SECONDS_RANGE),
        FaultKind("ZooKeeper server frozen past the sessions", Action.FREEZE, servers,
                  LONG_SECONDS_RANGE),
        FaultKind("ZooKeeper server cut off from its peers", Action.PARTITION, servers,
                  LONG_SECONDS_RANGE),
        FaultKind("ZooKeeper link cut between two servers", Action.PARTITION_PAIR, pairs,
                  ANY_SECONDS_RANGE),
        FaultKind("ZooKeeper quorum lost", Action.KILL, [*pairs, SERVER_ROLES], ANY_SECONDS_RANGE),
    ]
