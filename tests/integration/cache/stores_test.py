"""Reads and writes of each database through Redis, with each race of the protocol forced."""

from cache_test_case import CacheTestCase, KeyValueTests, start_mongodb
from caches import Redis
from databases import Mariadb
from fleet import HOST, wait_until


class StoreTests(KeyValueTests):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.store = cls.start_store(cls.class_sandbox)
        cls.cache = Redis(cls.class_sandbox)

    def start_reader_and_writer(self, **settings):
        """Returns a reader and a writer. The row "k" has the value "old", and is not cached."""
        writer = self.start_worker(**settings)
        self.start_worker()("put", "k", "old")
        return self.start_worker(**settings), writer

    def get_unreachable_cache_url(self):
        return f"redis://{HOST}:{self.sandbox.fleet.reserve_port()}"

    def test_rows_and_absent_rows_are_cached(self):
        reader, writer = self.start_reader_and_writer()
        self.assertEqual([reader("get", key) for key in ("k", "none") * 3], ["old", None] * 3)
        self.assertEqual([reader.get_counter("loads"), reader.get_counter("hits")], [2, 4])
        writer("put", "none", "some")
        writer("erase", "k")
        self.assertEqual([reader("get", "k"), reader("get", "none")], [None, "some"])

    def test_a_load_from_before_a_write_is_not_cached(self):
        reader, writer = self.start_reader_and_writer()
        reader.block_at("after_load", "get", "k")
        writer("put", "k", "new")
        self.assertEqual(reader("get", "k"), "new")
        self.assertEqual(reader.unblock_and_join("after_load"), ["old"])
        self.assertEqual(writer("get", "k"), "new")
        self.assertEqual(reader.get_counter("late_loads"), 1)

    def test_a_load_before_the_prepare_is_invalidated(self):
        reader, writer = self.start_reader_and_writer()
        writer.block_at("before_prepare", "put", "k", "new")
        self.assertEqual(reader("get", "k"), "old")
        writer.unblock_and_join("before_prepare")
        self.assertEqual(reader("get", "k"), "new")

    def test_a_load_between_invalidation_and_commit_is_not_cached(self):
        reader, writer = self.start_reader_and_writer()
        for *request, expected in (("put", "k", "1", "1"), ("incr", "k", "2"), ("erase", "k", None),
                                   ("incr", "k", "1"), ("erase", "k", None), ("put", "k", "", "")):
            writer.block_at("before_commit", *request)
            reader("arm", "after_load")
            reader.spawn("get", "k")
            wait_until(lambda: reader("is_hit", "after_load") or self.is_load_blocked(),
                       "the load overlaps the write")
            writer.unblock_and_join("before_commit")
            reader.unblock_and_join("after_load")
            self.assertEqual(reader("get", "k"), expected)

    def test_a_strong_read_ignores_an_eventual_load(self):
        reader, writer = self.start_reader_and_writer()
        writer.block_at("before_commit", "put", "k", "new")
        self.assertEqual(self.start_worker(mode="eventual")("get", "k"), "old")
        writer.unblock_and_join("before_commit")
        self.assertEqual(reader("get", "k"), "new")

    def test_a_stalled_writer_loses_its_lock(self):
        reader, _ = self.start_reader_and_writer()
        writer = self.start_worker(stall_timeout=1)
        writer.block_at("before_commit", "put", "k", "new")
        wait_until(lambda: reader("get", "k") == "old" and reader.get_counter("hits"),
                   "the old value is cached")
        writer("open", "before_commit")
        is_acknowledged = "result" in writer("join")[0]
        self.assertEqual(reader("get", "k"), "new" if is_acknowledged else "old")
        self.cache("FLUSHALL")
        self.assertEqual(reader("get", "k"), "new" if is_acknowledged else "old")

    def test_a_stalled_update_does_not_overwrite_another(self):
        stalled_writer, other_writer = self.start_worker(stall_timeout=1), self.start_worker()
        stalled_writer.block_at("before_commit", "incr", "n")
        self.assertEqual(other_writer("incr", "n"), "1")
        stalled_writer("open", "before_commit")
        response = stalled_writer("join")[0]
        self.assertIn(response.get("result") or response["fault"], ("2", "outcome unknown"))
        self.assertEqual(other_writer("get", "n"), response.get("result", "1"))

    def test_the_lease_of_a_killed_loader_expires(self):
        loader, waiter = self.start_reader_and_writer(lease=1)
        loader.block_at("after_load", "get", "k")
        loader.kill()
        self.assertEqual(waiter("get", "k"), "old")
        self.assertEqual([waiter.get_counter("loads"), waiter.get_counter("direct_loads")], [1, 0])

    def test_without_the_cache_strong_writes_fail_and_reads_succeed(self):
        reader, _ = self.start_reader_and_writer()
        cacheless_client = self.start_worker(cache=self.get_unreachable_cache_url())
        with self.assert_fails("unavailable: Redis"):
            cacheless_client("put", "k", "new")
        self.assertEqual([cacheless_client("get", "k"), reader("get", "k")], ["old", "old"])
        self.assertEqual([cacheless_client.get_counter("direct_loads"),
                          reader.get_counter("uncacheable")], [1, 0])

    def test_an_eventual_write_that_cannot_invalidate_is_seen_after_the_ttl(self):
        reader, writer = self.start_reader_and_writer(mode="eventual", ttl=0.5, refresh_after=1)
        reader("get", "k")
        writer("put", "k", "dropped")
        self.assertEqual(reader("get", "k"), "dropped")
        cacheless_client = self.start_worker(cache=self.get_unreachable_cache_url(),
                                             mode="eventual")
        cacheless_client("put", "k", "new")
        self.assertEqual(cacheless_client.get_counter("lost_drops"), 1)
        for name in self.cache("KEYS", f"{self.prefix}:*"):
            self.assertNotEqual(self.cache("PTTL", name), -1)
            self.assertLessEqual(self.cache("PTTL", name), 500)
        wait_until(lambda: reader("get", "k") == "new", "the entry expires")

    def test_two_servers_with_one_table_name_share_no_rows(self):
        main_store_client, writer = self.start_reader_and_writer()
        other_store = self.start_store(self.sandbox)
        other_store_client = self.start_worker(store=other_store.url)
        other_store_client("put", "k", "other")
        other_store_client("put", "only there", "row")
        for _ in range(2):
            self.assertEqual([main_store_client("get", "k"), other_store_client("get", "k")],
                             ["old", "other"])
            self.assertEqual([main_store_client("get", "only there"),
                              other_store_client("get", "only there")],
                             [None, "row"])
        self.assertEqual(other_store_client.get_counter("foreign_rows"), 4)
        self.assertEqual(self.start_worker(mode="eventual")("get", "k"), "old")

        # A reader that waits for the other server's load must not use its result.
        writer("put", "k", "new")
        other_store_client.block_at("after_load", "get", "k")
        main_store_client.spawn("get", "k", threads=2)
        wait_until(lambda: main_store_client.get_counter("waits") == 2,
                   "both wait for the other's lease")
        self.assertEqual([other_store_client.unblock_and_join("after_load"),
                          main_store_client.join()],
                         [["other"], ["new", "new"]])

    def test_a_table_keeps_its_id_under_another_host_name(self):
        reader, _ = self.start_reader_and_writer()
        reader("get", "k")
        alias_client = self.start_worker(store=self.store.url.replace(HOST, "localhost"))
        self.assertEqual([alias_client("get", "k"), alias_client.get_counter("hits")], ["old", 1])

    def test_a_table_that_is_recreated_starts_cold(self):
        old_client, writer = self.start_reader_and_writer()
        writer("put", "j", "old")
        self.assertEqual([old_client("get", "k"), old_client("get", "j")], ["old", "old"])
        self.recreate_table()
        new_client = self.start_worker()
        self.assertIsNone(new_client("get", "j"))
        # Each sees the other's writes, although they started with different table ids.
        new_client("put", "k", "new")
        self.assertEqual(old_client("get", "k"), "new")
        writer("put", "j", "new")
        self.assertEqual([new_client("get", "j"), old_client("get", "j")], ["new", "new"])
        self.assertEqual(old_client.get_counter("hits"), 1)

    def test_an_unresponsive_database_is_an_error_not_a_missing_row(self):
        reader, _ = self.start_reader_and_writer(read_timeout=1, silence_timeout=1, lease=1)
        with self.store.pause(), self.assert_fails("unavailable"):
            reader("get", "k")
        self.assertEqual(self.start_worker()("get", "k"), "old")


class OnMariadb(StoreTests, CacheTestCase):
    start_store = Mariadb

    def create_table(self, name, columns="k VARBINARY(1025) PRIMARY KEY, v MEDIUMBLOB NOT NULL",
                     options="ENGINE = InnoDB COMMENT = 'lockstep rows, format 1'"):
        self.store.execute_sql(f"CREATE OR REPLACE TABLE app.{name} ({columns}) {options}")

    def recreate_table(self):
        self.create_table(self.prefix)

    def is_load_blocked(self):
        return self.store.execute_sql(
            "SHOW STATUS LIKE 'Innodb_row_lock_current_waits'")[0][1] != "0"

    def test_a_blocked_load_ends_at_its_deadline(self):
        reader, writer = self.start_reader_and_writer(read_timeout=0.5, lease=1)
        writer.block_at("before_commit", "put", "k", "new")
        with self.assert_fails("unavailable: .*in time"):
            reader("get", "k")
        writer.unblock_and_join("before_commit")
        self.assertEqual(self.start_worker()("get", "k"), "new")

    def test_unsupported_tables_and_bad_logins_are_refused(self):
        self.store.execute_sql("CREATE TABLE app.unlocked (k VARBINARY(9) PRIMARY KEY, v BLOB) "
                               "ENGINE = MyISAM COMMENT = 'lockstep rows, format 1'")
        for settings, message in (
                ({"table": "unlocked"}, 'the engine must be "InnoDB", not "MyISAM"'),
                ({"table": "missing", "create_table": False}, "has no table missing"),
                ({"store": self.store.url.replace("p%40ss", "hunter2")}, "Access denied")):
            with self.assert_fails(f"refused: .*{message}") as caught:
                self.start_worker(**settings)("get", "k")
            self.assertNotIn("hunter2", str(caught.exception))

    def test_a_layout_that_could_mix_keys_or_change_values_is_refused(self):
        for columns, subject in (
                ("k VARCHAR(1025) CHARSET latin1 PRIMARY KEY, v MEDIUMBLOB", "type of k"),
                ("k BINARY(200) PRIMARY KEY, v MEDIUMBLOB", "type of k"),
                ("k VARBINARY(1025) PRIMARY KEY, v MEDIUMTEXT", "type of v"),
                ("k VARBINARY(1025), v MEDIUMBLOB", "unique keys"),
                ("k VARBINARY(1025), v MEDIUMBLOB, PRIMARY KEY (k(10))", "unique keys"),
                ("k VARBINARY(1025) PRIMARY KEY, v MEDIUMBLOB, UNIQUE (v(10))", "unique keys")):
            self.create_table(self.prefix, columns)
            with self.assert_fails(f"refused: .*the {subject} must be"):
                self.start_worker()("put", "k", "v")
            self.assertEqual(self.store.execute_sql(f"SELECT k FROM app.{self.prefix}"), ())

    def test_keys_altered_to_text_are_refused_on_an_open_connection(self):
        reader, writer = self.start_reader_and_writer()
        self.assertEqual([reader("get", "k"), writer("get", "other")], ["old", None])
        self.store.execute_sql(
            f"ALTER TABLE app.{self.prefix} MODIFY k VARCHAR(1025) CHARSET latin1")
        for client, *request in ((reader, "get", "K"), (writer, "put", "K", "mixed")):
            with self.assert_fails("refused: .*the type of k must be"):
                client(*request)
        self.assertEqual(self.store.execute_sql(f"SELECT v FROM app.{self.prefix} WHERE k = 'k'"),
                         ((b"old",),))

    def test_a_copy_has_the_same_id_until_it_is_deleted(self):
        reader, _ = self.start_reader_and_writer()
        reader("get", "k")
        store_copy = Mariadb(self.sandbox)
        table = f"app.{self.prefix}"
        store_copy.execute_sql(
            self.store.execute_sql(f"SHOW CREATE TABLE {table}")[0][1].replace(
                "TABLE ", "TABLE app."))
        for key, value in self.store.execute_sql(f"SELECT HEX(k), HEX(v) FROM {table}"):
            store_copy.execute_sql(f"INSERT INTO {table} VALUES (X'{key}', X'{value}')")
        for expected_hits in (1, 0):
            client = self.start_worker(store=store_copy.url)
            self.assertEqual([client("get", "k"), client.get_counter("hits")],
                             ["old", expected_hits])
            store_copy.execute_sql(f"DELETE FROM {table} WHERE LENGTH(k) > 1024")

    def test_a_replica_is_not_read(self):
        self.store.execute_sql("SET GLOBAL read_only = 1")
        self.addCleanup(self.store.execute_sql, "SET GLOBAL read_only = 0")
        with self.assert_fails("unavailable: .*not the primary"):
            self.start_worker()("get", "k")

    def test_a_server_that_sets_only_innodb_read_only_is_not_read(self):
        replica = Mariadb(self.sandbox)
        client = self.start_worker(store=replica.url)
        client("put", "k", "old")
        replica.restart_with("--innodb-read-only")
        with self.assert_fails("unavailable: .*not the primary"):
            client("get", "k")

    def test_a_demoted_primary_is_not_read_on_an_open_connection(self):
        client = self.start_worker()
        client("put", "k", "old")
        self.store.execute_sql("SET GLOBAL read_only = 1")
        self.addCleanup(self.store.execute_sql, "SET GLOBAL read_only = 0")
        with self.assert_fails("unavailable: .*not the primary"):
            client("get", "k")
        self.store.execute_sql("SET GLOBAL read_only = 0")
        self.assertEqual(client("get", "k"), "old")


class OnMongodb(StoreTests, CacheTestCase):
    start_store = staticmethod(start_mongodb)

    def recreate_table(self):
        self.store.client.app.drop_collection(self.prefix)

    def is_load_blocked(self):
        return False

    def test_an_erased_row_leaves_no_document(self):
        _, writer = self.start_reader_and_writer()
        writer("erase", "k")
        with self.assert_fails("unavailable"):
            self.start_worker(cache=self.get_unreachable_cache_url())("put", "k", "abandoned")
        self.assertEqual(list(self.store.client.app[self.prefix].find()), [])

    def test_a_read_of_a_missing_collection_is_not_cached(self):
        reader = self.start_worker(create_table=False)
        self.assertEqual([reader("get", "k"), reader.get_counter("uncacheable")], [None, 1])
        self.assertNotIn(self.prefix, self.store.client.app.list_collection_names())

    def test_another_format_is_not_modified(self):
        rows = self.store.client.app[self.prefix]
        rows.insert_one(document := {"_id": b"k", "format": 2})
        for request in (("get", "k"), ("put", "k", "v")):
            with self.assert_fails("damaged: .*not in format 1"):
                self.start_worker()(*request)
        self.assertEqual(list(rows.find()), [document])


class OnStandaloneMongodb(KeyValueTests, CacheTestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.store = start_mongodb(cls.class_sandbox, replicated=False)
        cls.cache = Redis(cls.class_sandbox)
