"""Real cache servers with default settings except for their addresses, and fault injection."""

import contextlib
import getpass
import itertools
import socket
from collections.abc import Iterator
from typing import Any

import redis  # type: ignore[import]

from fleet import HOST, TIMEOUT_SECONDS, is_listening, wait_until
from relay import Relay
from sandbox import Sandbox, Server

HASH_SLOT_COUNT = 16384


class Memcached(Server):
    def __init__(self, sandbox: Sandbox, *flags: object) -> None:
        super().__init__(sandbox)
        self._flags = flags
        self.url = f"memcached://{HOST}:{self.port}"
        self.start()

    def get_command(self) -> list[object]:
        return ["memcached", "-u", getpass.getuser(), "-l", HOST, "-p", self.port, *self._flags]

    def is_ready(self) -> bool:
        return is_listening(self.port)

    def send_command(self, request: str) -> str:
        with socket.create_connection((HOST, self.port), TIMEOUT_SECONDS) as connection:
            connection.sendall(f"{request}\r\nquit\r\n".encode("latin-1"))
            return connection.makefile("rb").read().decode("latin-1")

    def overwrite(self, key: str, content: str) -> None:
        self.send_command(f"set {key} 0 0 {len(content)}\r\n{content}")

    def evict_all(self) -> None:
        """Fills the memory with small items until all other items are evicted."""
        batch_ids = itertools.count()

        def fill_and_check_evicted() -> bool:
            batch_id = next(batch_ids)
            self.send_command("".join(
                f"set ~{batch_id}-{i}-{size} 0 0 {size} noreply\r\n{'x' * size}\r\n"
                for i in range(4000)
                for size in (10, 40, 70, 110)) + "mn")
            with socket.create_connection((HOST, self.port), TIMEOUT_SECONDS) as connection:
                connection.sendall(b"lru_crawler metadump hash\r\n")
                lines = connection.makefile("rb")
                return next(line for line in lines if not line.startswith(b"key=~")) == b"END\r\n"

        self.send_command("cache_memlimit 8")
        wait_until(fill_and_check_evicted, "memcached has evicted everything")
        self.send_command("cache_memlimit 64")


class Redis(Server):
    def __init__(self, sandbox: Sandbox, *flags: object, password: str | None = None) -> None:
        super().__init__(sandbox)
        self._flags = [*flags, *(["--requirepass", password] if password else [])]
        self._client = redis.Redis(HOST, self.port, password=password, encoding="latin-1",
                                   socket_timeout=TIMEOUT_SECONDS, decode_responses=True)
        self._client.response_callbacks.clear()
        sandbox.cleanup.callback(self._client.connection_pool.disconnect)
        self.url = f"redis://{HOST}:{self.port}"
        self.start()

    def get_command(self) -> list[object]:
        return ["redis-server", "--bind", HOST, "--port", self.port, *self._flags]

    def is_ready(self) -> bool:
        with contextlib.suppress(redis.ConnectionError):
            return bool(self("PING"))
        return False

    def __call__(self, *command: object) -> Any:
        return self._client.execute_command(*command)

    def get_info(self, field: str) -> str:
        return str(self("INFO")).partition(f"\n{field}:")[2].partition("\r")[0]

    def overwrite(self, key: str, content: str) -> None:
        self("SET", key, content)

    def evict_all(self) -> None:
        before = self.get_info("evicted_keys")
        self("CONFIG", "SET", "maxmemory-policy", "allkeys-random")
        self("SET", f"{self.find_hash_tag()}padding", "x")
        self("CONFIG", "SET", "maxmemory", 1)
        wait_until(lambda: self.get_info("evicted_keys") != before and self("DBSIZE") == 0,
                   "Redis has evicted everything")
        self("CONFIG", "SET", "maxmemory", 0)

    def get_owner_port(self, key: str) -> int:
        """Returns the port of the node that owns the slot of `key`, according to this node."""
        try:
            self("EXISTS", key)
            return self.port
        except redis.ResponseError as moved_error:
            return int(str(moved_error).rpartition(":")[2])

    def serves_key(self, key: str) -> bool:
        with contextlib.suppress(redis.ResponseError):
            self("GET", key)
            return True
        return False

    def find_hash_tag(self) -> str:
        """Returns a hash tag that maps any key containing it to this node."""
        return next(tag for i in range(1000) if self.serves_key(tag := f"{{{i}}}"))

    def wait_for_replication(self, primary: "Redis") -> None:
        offset = int(primary.get_info("master_repl_offset"))
        wait_until(lambda: self.get_info("master_link_status") == "up"
                   and int(self.get_info("slave_repl_offset")) >= offset,
                   "the replica has caught up")

    def stop_replication(self) -> None:
        """Disconnects this replica from its primary. It keeps its data."""
        self("CONFIG", "SET", "masterauth", "wrong")
        self("CLIENT", "KILL", "TYPE", "master")


class Cluster:
    """Three primaries, of which the first has a replica. Their bus can be partitioned."""

    def __init__(self, sandbox: Sandbox, node_timeout_ms: int = 600_000) -> None:
        self._node_timeout_ms = node_timeout_ms
        self._bus_relays: list[Relay] = []
        self.nodes = [self._start_node(sandbox) for _ in range(4)]
        *self.primaries, self.replica = self.nodes
        self.url = self.primaries[1].url
        for i, node in enumerate(self.primaries):
            node("CLUSTER", "SET-CONFIG-EPOCH", i + 1)
            node("CLUSTER", "ADDSLOTSRANGE", HASH_SLOT_COUNT * i // 3,
                 HASH_SLOT_COUNT * (i + 1) // 3 - 1)
        for i, node in enumerate(self.nodes):
            for other, relay in zip(self.nodes[:i], self._bus_relays):
                node("CLUSTER", "MEET", HOST, other.port, relay.port)
        primary_id = self.primaries[0]("CLUSTER", "MYID")
        wait_until(lambda: primary_id in self.replica("CLUSTER", "NODES"), "the nodes have met")
        self.replica("CLUSTER", "REPLICATE", primary_id)
        self.replica.wait_for_replication(self.primaries[0])
        for node in self.nodes:
            wait_until(lambda: f"slave {primary_id}" in node("CLUSTER", "NODES"),
                       "every node knows whose replica it is")
        self.wait_until_healthy()

    def _start_node(self, sandbox: Sandbox) -> Redis:
        bus_port = sandbox.fleet.reserve_port()
        self._bus_relays.append(sandbox.cleanup.enter_context(contextlib.closing(Relay(bus_port))))
        return Redis(sandbox, "--cluster-enabled", "yes", "--cluster-port", bus_port,
                     "--cluster-announce-bus-port", self._bus_relays[-1].port,
                     "--cluster-node-timeout", self._node_timeout_ms,
                     "--cluster-replica-validity-factor", 0, "--repl-diskless-sync-delay", 0)

    def wait_until_healthy(self) -> None:
        for node in self.nodes:
            wait_until(lambda: "cluster_state:ok" in node("CLUSTER", "INFO"), "the cluster serves")

    def find_owner(self, key: str) -> Redis:
        return next(node for node in self.primaries if node.serves_key(key))

    def overwrite(self, key: str, content: str) -> None:
        self.find_owner(key).overwrite(key, content)

    def evict_all(self) -> None:
        for node in self.primaries:
            node.evict_all()

    def fail_over(self) -> None:
        """Kills the first primary, and waits until the others have elected its replica."""
        self.primaries[0].kill()
        self.nodes.remove(self.primaries[0])
        self.primaries[0] = self.replica
        self._set_node_timeout(500)
        wait_until(lambda: self.replica.get_info("role") == "master", "the replica is elected")
        self._set_node_timeout(self._node_timeout_ms)
        self.wait_until_healthy()

    @contextlib.contextmanager
    def migrate_slot(self, key: str, source: Redis, target: Redis) -> Iterator[None]:
        """In the `with` block, `target` has the data of the slot of `key`, but not the slot."""
        slot, target_id = source("CLUSTER", "KEYSLOT", key), target("CLUSTER", "MYID")
        target("CLUSTER", "SETSLOT", slot, "IMPORTING", source("CLUSTER", "MYID"))
        source("CLUSTER", "SETSLOT", slot, "MIGRATING", target_id)
        keys = source("CLUSTER", "GETKEYSINSLOT", slot, 1000)
        source("MIGRATE", HOST, target.port, "", 0, TIMEOUT_SECONDS * 1000, "KEYS", *keys)
        yield
        for node in (target, *(node for node in self.primaries if node is not target)):
            node("CLUSTER", "SETSLOT", slot, "NODE", target_id)

    def partition_bus(self) -> None:
        for relay in self._bus_relays:
            relay.partition()

    def force_takeover(self) -> None:
        """Promotes the replica without an election."""
        self.replica("CLUSTER", "FAILOVER", "TAKEOVER")
        wait_until(lambda: self.replica.get_info("role") == "master", "the replica has taken over")

    def _set_node_timeout(self, milliseconds: int) -> None:
        for node in self.nodes:
            node("CONFIG", "SET", "cluster-node-timeout", milliseconds)
