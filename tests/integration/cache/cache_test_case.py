"""The base class and shared cases of the cache's tests."""

import contextlib
import os
import time
import unittest

from build_paths import BUILD_DIR
from databases import Mongodb, find_mongod
from fleet import wait_until
from sandbox import create_sandbox
from worker import Worker, WorkerError


def sleep_for(seconds):
    """Waits for a time-based condition, such as the expiry of a lease."""
    deadline = time.monotonic() + seconds
    wait_until(lambda: time.monotonic() > deadline, f"{seconds} s have passed")


def start_mongodb(sandbox, **options):
    if not find_mongod(BUILD_DIR) and not os.environ.get("LOCKSTEP_REQUIRE_MONGODB"):
        raise unittest.SkipTest("there is no mongod")
    return Mongodb(sandbox, **options)


class CacheTestCase(unittest.TestCase):
    """`class_sandbox` lives as long as the class. `sandbox` and `prefix` are for one case."""

    cache = None
    store = None

    @classmethod
    def setUpClass(cls):
        cls.class_sandbox = cls.enterClassContext(create_sandbox(BUILD_DIR))

    def setUp(self):
        self.sandbox = self.enterContext(create_sandbox(BUILD_DIR))
        self.prefix = self._testMethodName[5:45]

    def start_worker(self, **settings):
        defaults = {"cache": self.cache and self.cache.url, "prefix": self.prefix}
        if self.store:
            defaults.update(store=self.store.url, table=self.prefix)
        return Worker(self.sandbox, **{**defaults, **settings})

    @contextlib.contextmanager
    def assert_fails(self, pattern):
        with self.assertRaisesRegex(WorkerError, pattern) as caught:
            yield caught


# Keys that expose bugs in quoting, truncation, collation or hash tags.
EDGE_CASE_KEYS = ["", " ", "a", "A", "a ", "a\0", "a\0b", "\r\nflush_all\r\n",
                  "'; DROP TABLE t; --", "\\", "$where", "{a}b", "{}a", "a{", "\xff\xfe", "%s",
                  "k" * 1023 + "1", "k" * 1023 + "2"]
EDGE_CASE_VALUES = ["", "\r\nEN\r\n", "".join(map(chr, range(256))), "\xff" * 1_000_000]


class KeyValueTests:
    """A mixin for any cache or store that has get, put and erase."""

    def test_any_bytes_are_a_key(self):
        client = self.start_worker()
        for i, key in enumerate(EDGE_CASE_KEYS):
            self.assertIsNone(client("get", key), key)
            client("put", key, str(i))
        for _ in ("loaded", "cached"):
            self.assertEqual([client("get", key) for key in EDGE_CASE_KEYS],
                             [str(i) for i in range(len(EDGE_CASE_KEYS))])

    def test_any_bytes_are_a_value(self):
        client = self.start_worker()
        for value in EDGE_CASE_VALUES:
            client("put", "k", value)
            self.assertTrue(client("get", "k") == client("get", "k") == value, value[:20])
        client("erase", "k")
        self.assertIsNone(client("get", "k"))
        with self.assert_fails("refused: the value has 1000001 bytes"):
            client("put", "k", "x" * 1_000_001)
        with self.assert_fails("refused: the key has 1025 bytes"):
            client("put", "k" * 1025, "")
        self.assertIsNone(client("get", "k"))

    def test_increments_from_many_threads_all_count(self):
        clients = [self.start_worker(), self.start_worker()]
        for client in clients:
            client.spawn("incr", "k", threads=20)
        results = [int(result) for client in clients for result in client.join()]
        self.assertEqual(sorted(results), list(range(1, 41)))
        self.assertEqual(clients[0]("get", "k"), "40")
