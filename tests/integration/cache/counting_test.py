"""Two processes increment one memcached key, LOCKSTEP_INCREMENTS times each."""

import os

from cache_test_case import CacheTestCase
from caches import Memcached
from fleet import wait_until

INCREMENT_COUNT = int(os.environ.get("LOCKSTEP_INCREMENTS", 100_000))


class Counting(CacheTestCase):
    def increment_concurrently(self, method, count):
        clients = [self.start_worker(), self.start_worker()]
        clients[0]("erase", "counter")
        for client in clients:
            client.spawn("count", method, count)
        start_times, end_times = zip(*(client.join()[0] for client in clients))
        self.workers_overlapped = max(start_times) < min(end_times)
        total = int(clients[0]("get", "counter"))
        print(f"{method}: {total} of {2 * count} "
              f"in {(max(end_times) - min(start_times)) / 1e9:.1f} s")
        return total

    def setUp(self):
        super().setUp()
        self.cache = Memcached(self.sandbox)

    def test_update_loses_no_increments(self):
        self.assertEqual(self.increment_concurrently("update", INCREMENT_COUNT),
                         2 * INCREMENT_COUNT)
        self.assertTrue(self.workers_overlapped)

    def test_the_mutex_loses_no_increments(self):
        self.assertEqual(self.increment_concurrently("mutex", INCREMENT_COUNT), 2 * INCREMENT_COUNT)
        self.assertTrue(self.workers_overlapped)

    def test_the_get_set_verify_mutex_loses_increments(self):
        count = INCREMENT_COUNT // 20
        wait_until(lambda: self.increment_concurrently("get-set-verify", count) < 2 * count,
                   "an increment is lost")
