"""Processes read and write during injected faults. Their journal is then checked."""

import contextlib
import itertools
import unittest

import history
from cache_test_case import CacheTestCase, sleep_for, start_mongodb
from caches import Cluster, Memcached, Redis
from databases import Mariadb
from fleet import wait_until
from history import Event

LEASE_SECONDS = 0.2
# memcached rounds a lease up to whole seconds and adds two, and its clock can lag by one more.
MEMCACHED_LEASE_SECONDS = 4


class Checker(unittest.TestCase):
    def test_a_read_is_stale_only_after_a_newer_operation_ended(self):
        overlapping_read, later_read = Event("k", "read", 15, 30, 0), Event("k", "read", 21, 22, 0)
        other_key_read = Event("j", "read", 40, 41, 0)
        for operation in ("write", "read"):
            events = [later_read, other_key_read, Event("k", operation, 10, 20, 1),
                      overlapping_read]
            self.assertEqual(history.find_stale_reads(events), [later_read])

    def test_two_increments_with_one_result_are_a_lost_update(self):
        events = history.parse_journal("k write 1 2 1\nk write 3 4 1\nj write 1 2 1\nj wri")
        self.assertEqual(history.find_lost_updates(events), [("k", 1)])


class HistoryTests:
    """Three processes of two threads each. The first only reads."""

    def start_workload(self, cache, hash_tag="", mode="strong"):
        self.cache = cache
        self.keys = ([f"{hash_tag}{i}" if i else f"{hash_tag}first" for i in range(4)]
                     + ["other", "more"])
        self.journal_path = self.sandbox.create_directory() / "journal"
        self.journal_path.touch()
        self.lease_seconds = (MEMCACHED_LEASE_SECONDS if isinstance(cache, Memcached)
                              else LEASE_SECONDS)
        self.mode = mode
        self.seeds = itertools.count()
        self.clients = [self.start_client(writes=i > 0) for i in range(3)]
        self.wait_for_progress()

    def start_client(self, writes=True):
        client = self.start_worker(mode=self.mode, lease=LEASE_SECONDS, stall_timeout=1, ttl=20,
                                   refresh_after=0.002, seed=next(self.seeds), writes=writes)
        client.spawn("churn", str(self.journal_path), self.keys, threads=2)
        return client

    def read_events(self):
        return history.parse_journal(self.journal_path.read_text())

    def wait_for_progress(self):
        """Waits until every key has been written and then read."""
        journal_offset = self.journal_path.stat().st_size

        def are_keys_written_then_read():
            with self.journal_path.open() as journal:
                journal.seek(journal_offset)
                events = history.parse_journal(journal.read().partition("\n")[2])
            written_keys = set()
            read_keys = set()
            for event in events:
                if event.operation == "write":
                    written_keys.add(event.key)
                elif event.key in written_keys:
                    read_keys.add(event.key)
            return read_keys == set(self.keys)

        wait_until(are_keys_written_then_read, "every key has been written and read")

    @contextlib.contextmanager
    def pause_all_clients(self):
        with contextlib.ExitStack() as pauses:
            for client in self.clients:
                pauses.enter_context(client.pause())
            yield

    def crash_and_restart_writer(self):
        for breakpoint_name in ("after_load", "before_commit", None):
            if breakpoint_name:
                self.clients[1].block_at(breakpoint_name)
            self.clients[1].kill()
            self.clients[1] = self.start_client()
        self.wait_for_progress()

    def pause_at_breakpoint(self, client, breakpoint_name, wait_for_others=True):
        client.block_at(breakpoint_name)
        with client.pause():
            sleep_for(self.lease_seconds if breakpoint_name == "after_load" else LEASE_SECONDS)
            if wait_for_others:
                self.wait_for_progress()
        client("open", breakpoint_name)
        self.wait_for_progress()

    def evict_entries(self):
        # An active key is never the least recently used, so the clients must be paused.
        with (self.pause_all_clients() if isinstance(self.cache, Memcached)
              else contextlib.nullcontext()):
            self.cache.evict_all()
        self.wait_for_progress()

    def restart_server(self, server):
        """Kills and restarts `server`. Redis restores a snapshot in which every key is stale."""
        if isinstance(server, Redis):
            wait_until(lambda: self.save_snapshot_with_rows(server), "a snapshot has rows")
            self.wait_for_progress()
        server.kill()
        server.start()
        self.wait_for_progress()

    @staticmethod
    def save_snapshot_with_rows(server):
        server("SAVE")
        return (server.directory / "dump.rdb").read_bytes().count(b"L1") >= 2

    def fail_over(self):
        self.cache.replica.wait_for_replication(self.cache.primaries[0])
        self.cache.replica.stop_replication()
        self.wait_for_progress()
        self.cache.fail_over()
        self.wait_for_progress()

    def inject_client_faults_and_evict(self):
        self.crash_and_restart_writer()
        late_load_count = self.clients[0].get_counter("late_loads")

        # The blocked load may be one that would not have been cached, so retry.
        def cause_late_load():
            self.pause_at_breakpoint(self.clients[0], "after_load")
            return self.clients[0].get_counter("late_loads") > late_load_count

        wait_until(cause_late_load, "a paused loader has tried to fill")
        self.pause_at_breakpoint(self.clients[1], "before_commit")
        for _ in range(2):
            self.pause_at_breakpoint(self.clients[1], "before_commit", wait_for_others=False)
        self.evict_entries()

    def check_history(self):
        hit_count = self.clients[0].get_counter("hits")
        events = self.read_events()
        write_count = sum(event.operation == "write" for event in events)
        print(f"{len(events) - write_count} reads, {write_count} writes; "
              f"one reader had {hit_count} hits")
        self.assertEqual(history.find_stale_reads(events)[:3], [])
        self.assertEqual(history.find_lost_updates(events), [])
        self.assertGreater(hit_count, 0)

    def test_redis(self):
        self.start_workload(Redis(self.sandbox))
        self.inject_client_faults_and_evict()
        self.restart_server(self.cache)
        self.check_history()

    def test_memcached(self):
        self.start_workload(Memcached(self.sandbox))
        self.inject_client_faults_and_evict()
        self.restart_server(self.cache)
        self.check_history()

    def test_cluster(self):
        cluster = Cluster(self.sandbox)
        self.start_workload(cluster, hash_tag=cluster.primaries[0].find_hash_tag())
        self.inject_client_faults_and_evict()
        self.restart_server(cluster.primaries[0])
        self.fail_over()
        self.check_history()

    def test_the_plain_cache_aside_pattern_reads_stale_rows(self):
        self.start_workload(Redis(self.sandbox), mode="textbook")

        def cause_stale_read():
            self.pause_at_breakpoint(self.clients[0], "after_load")
            return history.find_stale_reads(self.read_events())

        wait_until(cause_stale_read, "a read is stale")
        print(f"{len(history.find_stale_reads(self.read_events()))} stale reads")

    def test_a_thousand_cold_readers_cause_one_load(self):
        for cache in (Redis(self.sandbox), Memcached(self.sandbox)):
            clients = [self.start_worker(cache=cache.url) for _ in range(10)]
            clients[0]("put", "cold", "row")
            initial_load_count = self.store.count_loads()
            # The lease holder is blocked until every reader has had a cache miss.
            for client in clients:
                client("arm", "after_load")
            for client in clients:
                client.spawn("get", "cold", threads=100)

            def sum_counter(counter):
                return sum(client.get_counter(counter) for client in clients)

            wait_until(lambda: sum_counter("misses") + sum_counter("hits") == 1000,
                       "every reader has queried the cache")
            for client in clients:
                client("open", "after_load")
            self.assertEqual([row for client in clients for row in client.join()], ["row"] * 1000)
            self.assertEqual((sum_counter("misses"), self.store.count_loads() - initial_load_count),
                             (1000, 1))


class MariadbHistories(HistoryTests, CacheTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.store = Mariadb(cls.class_sandbox)


class MongodbHistories(HistoryTests, CacheTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.store = start_mongodb(cls.class_sandbox)
