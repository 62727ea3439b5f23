"""Values, locks and the queue on each kind of cache, with no database."""

import time

from cache_test_case import CacheTestCase, KeyValueTests
from caches import Cluster, Memcached, Redis
from fleet import HOST, wait_until

HOUR_MS = 3_600_000


class BackendTests(KeyValueTests):
    def test_a_lock_has_one_owner(self):
        first, second = self.start_worker(), self.start_worker()
        self.assertTrue(first("try_lock", "k", HOUR_MS))
        self.assertFalse(second("try_lock", "k", HOUR_MS))
        self.assertTrue(first("renew"))
        self.assertFalse(second("try_lock", "k", HOUR_MS))
        self.assertTrue(first("unlock"))
        self.assertTrue(second("try_lock", "k", HOUR_MS))

    def test_an_expired_owner_cannot_unlock_or_renew(self):
        releaser, renewer, successor_of_releaser = (self.start_worker(), self.start_worker(),
                                                    self.start_worker())
        start_time = time.monotonic()
        self.assertTrue(releaser("try_lock", "a", 300) and renewer("try_lock", "b", 300))
        successor_of_renewer = self.start_worker()
        wait_until(lambda: successor_of_releaser("try_lock", "a", HOUR_MS), "one lock expires")
        self.assertGreater(time.monotonic() - start_time, 0.3)
        wait_until(lambda: successor_of_renewer("try_lock", "b", HOUR_MS), "the other lock expires")
        self.assertFalse(releaser("unlock"))
        self.assertFalse(renewer("renew"))
        self.assertEqual([releaser.get_counter("lost_locks"), renewer.get_counter("lost_locks")],
                         [1, 1])
        self.assertTrue(successor_of_releaser("unlock") and successor_of_renewer("unlock"))

    def test_each_job_is_delivered_once(self):
        clients = [self.start_worker(), self.start_worker()]
        for i in range(40):
            self.assertEqual(clients[i % 2]("push", f"job\0{i}"), i + 1)
        self.assertEqual(clients[0]("pop")[0], "new queue")
        for client in clients:
            client.spawn("pop", threads=20)
        self.assertEqual(sorted(job for client in clients for job in client.join()),
                         [["job", i + 1, f"job\0{i}"] for i in range(40)])
        self.assertEqual(clients[0]("pop")[0], "empty")

    def test_an_evicted_queue_is_reported(self):
        client = self.start_worker()
        client("push", "evicted")
        self.cache.evict_all()
        client("push", "kept")
        self.assertEqual([client("pop") for _ in range(3)],
                         [["lost queue", 0, ""], ["job", 1, "kept"], ["empty", 0, ""]])

    def test_a_new_client_sees_an_evicted_queue_as_new(self):
        first = self.start_worker()
        first("pop")
        first("push", "evicted")
        self.cache.evict_all()
        self.start_worker()("push", "kept")
        new_client = self.start_worker()
        self.assertEqual([new_client("pop")[0] for _ in range(3)], ["new queue", "job", "empty"])

    def test_a_malformed_entry_is_an_error_not_a_miss(self):
        self.cache.overwrite(f"{self.prefix}:value:k", "someone else's")
        for command in ("get", "incr"):
            with self.assert_fails("damaged"):
                self.start_worker()(command, "k")


class SingleServerTests(BackendTests):
    def test_a_dead_server_is_an_error_not_a_miss(self):
        client = self.start_worker()
        client("get", "k")
        self.cache.kill()
        self.addCleanup(self.cache.start)
        with self.assert_fails(f"unavailable: .* at {HOST}:{self.cache.port}: "):
            client("get", "k")
        with self.assert_fails("unavailable: .*cannot connect"):
            client("put", "k", "surely not stored")

    def test_a_restart_fails_no_request(self):
        client = self.start_worker()
        client("get", "k")
        self.cache.kill()
        self.cache.start()
        self.assertEqual(client("incr", "k"), "1")

    def test_a_late_reply_is_not_matched_to_the_next_request(self):
        client = self.start_worker(request_timeout=1)
        self.start_worker()("put", "a", "for a")
        self.start_worker()("put", "b", "for b")
        self.call_with_retries(client, "get", "a")
        with self.cache.pause(), self.assert_fails("unavailable: .*no answer in time"):
            client("get", "a")
        self.assertEqual(self.call_with_retries(client, "get", "b"), "for b")

    @staticmethod
    def call_with_retries(client, *request):
        """Retries `request`, because a short timeout can also expire on a busy machine."""
        responses = []

        def has_succeeded():
            client.spawn(*request)
            responses.extend(client("join"))
            return "result" in responses[-1]

        wait_until(has_succeeded, "the server responds before the timeout")
        return responses[-1]["result"]


class OnRedis(SingleServerTests, CacheTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.cache = Redis(cls.class_sandbox)

    def test_an_evicted_job_is_reported(self):
        client = self.start_worker()
        client("pop")
        client("push", "evicted")
        job_keys = self.cache("KEYS", f"{self.prefix}:job:*")
        client("push", "kept")
        self.cache("DEL", *job_keys)
        self.assertEqual([client("pop"), client("pop")], [["lost job", 1, ""], ["job", 2, "kept"]])

    def test_a_snapshot_keeps_values_and_reports_the_queue(self):
        client = self.start_worker()
        client("put", "k", "kept")
        client("pop")
        client("push", "done")
        self.cache("SAVE")
        client("pop")
        client("push", "lost")
        self.cache.kill()
        self.cache.start()
        new_client = self.start_worker()
        self.assertEqual(new_client("get", "k"), "kept")
        self.assertEqual([new_client("pop")[0], new_client("pop")[0]], ["lost queue", "empty"])

    def test_passwords_and_databases(self):
        port = Redis(self.sandbox, password="se:cr@t").port
        self.start_worker(cache=f"redis://:se%3Acr%40t@{HOST}:{port}/3")("put", "k", "v")
        self.assertEqual(self.start_worker(cache=f"redis://default:se%3Acr%40t@{HOST}:{port}/3")(
            "get", "k"), "v")
        self.assertIsNone(
            self.start_worker(cache=f"redis://:se%3Acr%40t@{HOST}:{port}")("get", "k"))
        for credentials in ("", ":hunter2@"):
            with self.assert_fails(r"^refused: Redis at [\d.:]+ rejected the user or password$"):
                self.start_worker(cache=f"redis://{credentials}{HOST}:{port}")("get", "k")


class OnMemcached(SingleServerTests, CacheTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.cache = Memcached(cls.class_sandbox)

    def test_a_server_without_cas_is_refused(self):
        with self.assert_fails("refused: .*without -C"):
            self.start_worker(cache=Memcached(self.sandbox, "-C").url)("incr", "k")

    def test_a_cas_number_is_invalid_after_a_restart(self):
        server = Memcached(self.sandbox)
        first, second = self.start_worker(cache=server.url), self.start_worker(cache=server.url)
        cas_query = f"mg {self.prefix}:lock:k c"
        first("try_lock", "k", HOUR_MS)
        old_cas_reply = server.send_command(cas_query)
        server.kill()
        server.start()
        self.assertTrue(second("try_lock", "k", HOUR_MS))
        self.assertEqual(server.send_command(cas_query), old_cas_reply)
        self.assertFalse(first("unlock"))
        self.assertTrue(second("unlock"))


class OnCluster(BackendTests, CacheTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.cache = Cluster(cls.class_sandbox)

    def test_keys_are_routed_without_redirects(self):
        client = self.start_worker()
        for node in self.cache.nodes:
            node("CONFIG", "RESETSTAT")
        for key in [*map(str, range(100)), "{a}b", "{}a", "a{", "}{x}{y}", "\xff"]:
            client("put", key, "v")
        for node in self.cache.primaries:
            self.assertTrue(node("KEYS", f"{self.prefix}:*"))
            self.assertEqual(node.get_info("errorstat_MOVED"), "")

    def test_a_database_number_is_refused(self):
        with self.assert_fails("refused: .*lacks the URL's database"):
            self.start_worker(cache=f"{self.cache.url}/1")("get", "k")

    def test_a_seed_is_used_if_the_first_node_is_down(self):
        closed_port = self.sandbox.fleet.reserve_port()
        url = f"redis://{HOST}:{closed_port}?seed={HOST}:{self.cache.replica.port}"
        self.assertEqual(self.start_worker(cache=url)("incr", "k"), "1")

    def test_the_first_request_after_a_failover_succeeds(self):
        cluster = Cluster(self.sandbox)
        client, key = self.start_worker(cache=cluster.url), cluster.primaries[0].find_hash_tag()
        client("put", key, "1")
        cluster.replica.wait_for_replication(cluster.primaries[0])
        cluster.fail_over()
        self.assertEqual(client("incr", key), "2")

    def test_a_key_is_followed_while_its_slot_moves(self):
        client = self.start_worker()
        client("incr", "k")
        redis_key = f"{self.prefix}:value:k"
        source = self.cache.find_owner(redis_key)
        target = next(node for node in self.cache.primaries if node is not source)
        with self.cache.migrate_slot(redis_key, source, target):
            self.assertEqual(client("incr", "k"), "2")
        self.assertEqual(client("incr", "k"), "3")
        self.assertEqual(target("EXISTS", redis_key), 1)
