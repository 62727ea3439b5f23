"""cache-tool, and cached data across real rollouts."""

import subprocess
import urllib.request

from build_paths import PROGRAMS_DIR
from cache_test_case import CacheTestCase
from caches import Memcached, Redis
from databases import Mariadb
from fleet import DATASET, HOST, TIMEOUT_SECONDS, is_listening


class CacheTool(CacheTestCase):
    def run_tool(self, *arguments):
        result = subprocess.run([PROGRAMS_DIR / "cache-tool", *arguments], capture_output=True,
                                text=True, timeout=TIMEOUT_SECONDS)
        return result.returncode, result.stdout + result.stderr

    def test_with_and_without_a_store(self):
        store = Mariadb(self.sandbox)
        for i, cache in enumerate((Redis(self.sandbox), Memcached(self.sandbox))):
            for flags in ([], ["--store", store.url], ["--store", store.url, "--mode", "eventual"]):
                flags, key = ["--cache", cache.url, *flags], f"key {i} {len(flags)}"
                self.assertEqual(self.run_tool(*flags, "get", key),
                                 (1, f'cache-tool: "{key}" has no value\n'))
                self.assertEqual(self.run_tool(*flags, "incr", key, "--times", "3"), (0, "3\n"))
                self.assertEqual(self.run_tool(*flags, "put", key, "a b"), (0, ""))
                self.assertEqual(self.run_tool(*flags, "incr", key)[0], 2)
                self.assertEqual(self.run_tool(*flags, "get", key), (0, "a b\n"))
        self.assertEqual(
            store.execute_sql("SELECT COUNT(*) FROM app.lockstep_rows WHERE k LIKE 'key%'"),
            ((4,),))

    def test_numbers_are_decimal_and_in_range(self):
        url = Redis(self.sandbox).url
        self.assertEqual(self.run_tool("--cache", url, "incr", "k", "--times", "010"), (0, "10\n"))
        for increment_count in ("0x10", "0b1", "1e1", "1.0", "0", "-1", "", "1000000001", "9" * 30):
            self.assertEqual(
                self.run_tool("--cache", url, "incr", "k", "--times", increment_count)[0], 2,
                increment_count)
        for database in ("99", "9" * 30):
            exit_code, output = self.run_tool("--cache", f"{url}/{database}", "incr", "k")
            self.assertEqual(exit_code, 2, output)
            self.assertIn("lacks the URL's database", output)
        self.assertEqual(self.run_tool("--cache", url, "get", "k"), (0, "10\n"))

    def test_errors_include_the_address_but_no_password(self):
        address = f"{HOST}:{self.sandbox.fleet.reserve_port()}"
        cache_flags = ["--cache", f"redis://:hunter2@{address}"]
        for flags, expected_code, message in (
                (cache_flags, 3, f"Redis at {address}: cannot connect"),
                ([*cache_flags, "--store", f"mysql://u:hunter2@{address}/d"], 3,
                 f"MySQL at {address}"),
                (["--cache", f"rediss://:hunter2@{address}"], 2,
                 "--cache: a cache's URL must begin"),
                (["--cache", f"redis://:hunter2@{HOST}:99999"], 2, "--cache: the URL is malformed"),
                (["--cache", f"memcached://u:hunter2@{address}"], 2, "only a host and a port"),
                ([*cache_flags, "--store", f"mysql://u:hunter2@{address}"], 2,
                 "--store: a MySQL URL has"),
                ([*cache_flags, "--store", f"mongodb://u:hunter2@{HOST}:x"], 2,
                 "--store: the URL is"),
                ([*cache_flags, "--store", f"mongodb://u:x@hunter2@{address}/d"], 2,
                 "escape any @"),
                # Unescaped, each of these makes the user and password parse as an address.
                *(([*cache_flags, "--store", f"mongodb://{address}{suffix}@{address}/d"], 2,
                   "escape any @")
                  for suffix in ("/hunter2", "?hunter2", "/?hunter2=", "/x?hunter2=x",
                                 "?hunter2=/")),
                ([*cache_flags, "--store", f"mongodb://{address}/?hunter2=x"], 2,
                 "an option that is"),
                ([*cache_flags, "--store", f"mongodb://{address}/?tls=hunter2"], 2,
                 "--store: the URL"),
                ([*cache_flags, "--stor", f"mysql://u:hunter2@{address}/d"], 2, "not expected"),
                ([*cache_flags, "--mode", "quick"], 2, "--mode")):
            exit_code, output = self.run_tool(*flags, "get", "k")
            self.assertEqual(exit_code, expected_code, output)
            self.assertIn(message, output)
            self.assertNotIn("hunter2", output)


class Rollouts(CacheTestCase):
    def setUp(self):
        super().setUp()
        self.cache = Redis(self.sandbox)
        self.fleet = self.sandbox.fleet

    def roll_out(self, version):
        self.fleet.run_lockstep("rollout", DATASET, "--version", version,
                                "--from", self.fleet.directory / version)

    def test_a_thousand_readers_cause_one_load_for_each_version(self):
        self.store = Mariadb(self.sandbox)
        self.fleet.start_dev_coordinator({"services": {"a": {"max_parallel": 3}}})
        nodes = [f"a{i}" for i in range(10)]
        for node in nodes:
            self.fleet.start_agent(node, "--service", "a")
        self.fleet.wait_for_agents()
        clients = [self.start_worker(data_dir=str(self.fleet.directory / node)) for node in nodes]
        clients[0]("put", "hot", "row")

        for rollout_count, version in enumerate(("v1", "v2", "v3"), 1):
            (self.fleet.directory / version / "a").mkdir(parents=True)
            (self.fleet.directory / version / "a/data").write_text(version)
            initial_hit_count = sum(client.get_counter("hits") for client in clients)
            for client in clients:
                client.spawn("follow", "hot", version, threads=100)
            self.fleet.wait_until(
                lambda: rollout_count == 1
                or sum(client.get_counter("hits") for client in clients) > initial_hit_count + 1000,
                "the old version is being read")
            self.roll_out(version)
            all_results = [results for client in clients for results in client.join()]
            self.assertEqual(sum(version in results for results in all_results), 1000)
            for results in all_results:
                self.assertEqual(results, {name: [f"row from {name}"] for name in results})
            self.assertEqual(self.store.count_loads(), rollout_count)

    def test_the_search_example_warms_its_cache_before_serving(self):
        program, text_directory = PROGRAMS_DIR / "search-example", self.sandbox.create_directory()
        for word in ("apple", "birch", "cedar", "daisy", "elder"):
            (text_directory / word).write_text(word)
        self.fleet.start_dev_coordinator(
            {"services": {"terms": {"calls": ["postings"]}, "postings": {}}, "min_capacity": "0"})
        # The undrain hook runs as the node opens.
        cached_keys_path = self.fleet.directory / "cached_keys"
        list_keys_command = (f"redis-cli -h {HOST} -p {self.cache.port} "
                             f"KEYS \"*=$LOCKSTEP_VERSION:*\" >{cached_keys_path}")
        ports = {}
        for service, flags, hook_flags in (
                ("postings", [], []),
                ("terms", ["--cache", self.cache.url, "--hot", "Apple", "none"],
                 ["--undrain", list_keys_command])):
            port = ports[service] = self.fleet.reserve_port()
            self.fleet.start(service, program, service, "--data-dir",
                             self.fleet.directory / service, "--port", port, *flags)
            self.fleet.wait_until(lambda: is_listening(port), f"{service} listens")
            self.fleet.start_agent(service, "--service", service, "--address", f"{HOST}:{port}",
                                   "--reload", f"http://{HOST}:{port}/reload", *hook_flags)
        self.fleet.wait_for_agents()

        def search(word):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            try:
                with opener.open(f"http://{HOST}:{ports['terms']}/search?q={word}") as reply:
                    return reply.read().decode()
            except urllib.error.HTTPError:
                return None

        for version in ("v1", "v2"):
            subprocess.run([program, "index", "--text", text_directory, "--out",
                            self.fleet.directory / version],
                           check=True, capture_output=True)
            self.roll_out(version)
            self.assertEqual(sorted(name.split("=")[1]
                                    for name in cached_keys_path.read_text().splitlines()),
                             [f"{version}:apple", f"{version}:none"])
            self.fleet.wait_until(lambda: search("apple"), "terms has its routes")
            for word in [path.name for path in text_directory.iterdir()] * 2:
                self.assertIn(f"\t{word} (1)", search(word))
