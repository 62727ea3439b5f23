"""No stale row may be read after Redis restores old data or its primary is replaced.

A term is the period for which one server is the primary.
"""

import contextlib

from cache_test_case import CacheTestCase, sleep_for
from caches import Cluster, Redis
from databases import Mariadb
from fleet import HOST, wait_until
from relay import Relay

TERM_CHECK_SECONDS = 0.05


class TermsTestCase(CacheTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.store = Mariadb(cls.class_sandbox)

    def cache_old_value(self, key):
        """Returns a client that has cached the row, and the row's Redis key."""
        client = self.start_worker()
        client("put", key, "old")
        wait_until(lambda: client("get", key) == "old" and client.get_counter("hits"),
                   "the old value is cached")
        store_name = f"mysql/app/{self.prefix}"
        return client, f"{self.prefix}:row:{len(store_name)}:{store_name}:{key}"

    def assert_has_old_value(self, node, redis_key):
        self.assertTrue(node("GET", redis_key).endswith("old"))


class StandaloneTerms(TermsTestCase):
    def setUp(self):
        super().setUp()
        self.cache = Redis(self.sandbox, "--repl-diskless-sync-delay", 0)

    def start_lagging_replica(self):
        replica = Redis(self.sandbox, "--repl-diskless-sync-delay", 0, "--replicaof", HOST,
                        self.cache.port)
        replica.wait_for_replication(self.cache)
        client, redis_key = self.cache_old_value("k")
        replica.wait_for_replication(self.cache)
        replica.stop_replication()
        return replica, client, redis_key

    def test_a_row_from_a_snapshot(self):
        client, redis_key = self.cache_old_value("k")
        self.cache("SAVE")
        client("put", "k", "new")
        self.cache.kill()
        self.cache.start()
        self.assert_has_old_value(self.cache, redis_key)
        self.assertEqual([client("get", "k"), client("get", "k")], ["new", "new"])
        self.assertEqual(client.get_counter("direct_loads"), 0)

    def test_a_lease_from_a_snapshot(self):
        loader, writer = self.start_worker(), self.start_worker()
        writer("put", "k", "old")
        loader.block_at("after_load", "get", "k")
        self.cache("SAVE")
        writer("put", "k", "new")
        self.cache.kill()
        self.cache.start()
        self.assertEqual(self.cache("DBSIZE"), 1)
        loader.unblock_and_join("after_load")
        self.assertEqual(writer("get", "k"), "new")

    def test_a_primary_that_became_a_replica(self):
        successor, client, redis_key = self.start_lagging_replica()
        successor("REPLICAOF", "NO", "ONE")
        self.cache("REPLICAOF", HOST, self.sandbox.fleet.reserve_port())
        self.start_worker(cache=successor.url)("put", "k", "new")
        self.assert_has_old_value(self.cache, redis_key)
        self.assertEqual(client("get", "k"), "new")
        self.assertEqual(client.get_counter("direct_loads"), 1)

    def test_a_failover_behind_one_address(self):
        relay = self.enterContext(contextlib.closing(Relay(self.cache.port)))
        client = self.start_worker(cache=f"redis://{HOST}:{relay.port}")
        client("put", "k", "old")
        # As with a host name, only new connections reach the new primary.
        relay.server_port = Redis(self.sandbox).port
        self.cache("REPLICAOF", HOST, relay.server_port)
        client("put", "k", "new")
        self.assertEqual([client("get", "k"), client.get_counter("direct_loads")], ["new", 0])

    def test_a_primary_that_must_have_a_replica_stops_when_it_is_replaced(self):
        successor, client, redis_key = self.start_lagging_replica()
        self.cache("CONFIG", "SET", "min-replicas-to-write", 1)
        successor("REPLICAOF", "NO", "ONE")
        self.start_worker(cache=successor.url)("put", "k", "new")
        wait_until(lambda: self.cache.get_info("min_slaves_good_slaves") == "0",
                   "the old primary has no replica")
        self.assert_has_old_value(self.cache, redis_key)
        self.assertEqual(client("get", "k"), "new")

    def test_a_failover_and_failback(self):
        replica, client, redis_key = self.start_lagging_replica()
        client("put", "k", "new")
        replica("REPLICAOF", "NO", "ONE")
        self.cache("REPLICAOF", HOST, replica.port)
        self.cache.wait_for_replication(replica)
        self.cache("REPLICAOF", "NO", "ONE")
        sleep_for(TERM_CHECK_SECONDS)
        self.assert_has_old_value(self.cache, redis_key)
        self.assertEqual(client("get", "k"), "new")


class ClusterTerms(TermsTestCase):
    def setUp(self):
        super().setUp()
        self.cache = Cluster(self.sandbox)
        self.key = self.cache.primaries[0].find_hash_tag()

    def test_a_replaced_primary(self):
        reader, redis_key = self.cache_old_value(self.key)
        writer = self.start_worker()
        writer("get", self.key)
        self.cache.partition_bus()
        self.cache.force_takeover()
        new_primary_client = self.start_worker(cache=self.cache.replica.url)
        new_primary_client("put", self.key, "new")
        sleep_for(TERM_CHECK_SECONDS)
        self.assert_has_old_value(self.cache.primaries[0], redis_key)
        self.assertEqual(reader("get", self.key), "new")

        self.assertEqual(new_primary_client("get", self.key), "new")
        writer("put", self.key, "newer")
        self.assertEqual(new_primary_client("get", self.key), "newer")

    def test_a_slot_that_comes_back_after_a_failover_elsewhere(self):
        temporary_owner, original_owner = self.cache.primaries[:2]
        key = original_owner.find_hash_tag()
        client, redis_key = self.cache_old_value(key)
        with self.cache.migrate_slot(redis_key, original_owner, temporary_owner):
            pass
        self.cache.replica.wait_for_replication(temporary_owner)
        wait_until(lambda: self.cache.replica.get_owner_port(redis_key) == temporary_owner.port,
                   "the replica has the slot's new owner")
        self.cache.replica.stop_replication()
        client("put", key, "new")
        self.cache.fail_over()
        with self.cache.migrate_slot(redis_key, self.cache.replica, original_owner):
            pass
        sleep_for(TERM_CHECK_SECONDS)
        self.assert_has_old_value(original_owner, redis_key)
        self.assertEqual(client("get", key), "new")
