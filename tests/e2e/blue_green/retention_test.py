"""The retained version: rollbacks, pinned clients, streams and its unload."""

import contextlib

from blue_green_case import BlueGreenTestCase, make_exec_layers
from fleet import DATASET
from http_transport import Client
from request_kinds import STREAM_MARKER

# 20 seconds of messages: longer than a rollout on a busy machine, and shorter than drain_timeout.
STREAM_MESSAGE_COUNT = 200


class Retention(BlueGreenTestCase):
    def test_a_rollback_starts_no_process(self):
        self.start_mesh(make_exec_layers(1, 2, 1))
        original_processes = self.fleet.list_exec_processes()
        with self.run_checked_load() as load:
            load.wait_for_version(self.mesh.roll_out())
            self.assertEqual(self.fleet.get_standbys(),
                             dict.fromkeys(self.mesh.nodes, ("T0", "open")))
            start_entries = self.list_journal_entries("start")
            self.fleet.run_lockstep("rollback", DATASET)
            self.assertEqual({self.request_version() for _ in range(50)}, {"T0"})
            self.fleet.wait_for_unload()
        self.assertEqual(self.list_journal_entries("start"), start_entries)
        self.assert_process_versions("T0")
        self.assertTrue(all(process.is_running() for process in original_processes))

    def test_a_pinned_client_and_a_stream_finish_before_the_unload(self):
        self.start_mesh(make_exec_layers(1, 1))
        client = self.enterContext(contextlib.closing(Client(self.mesh.gateway_port)))
        stream = client.stream(f"retained{STREAM_MARKER}{STREAM_MESSAGE_COUNT}")
        messages = [next(stream)]
        self.mesh.roll_out()
        self.assertEqual([self.request_version("T0"), self.request_version()], ["T0", "T1"])

        self.end_retention()
        expected_standbys = {"a-1": ("T0", "draining"), "b-1": ("T0", "open")}
        self.fleet.wait_until(lambda: self.fleet.get_standbys() == expected_standbys,
                              "only the caller has closed T0", poll_seconds=0.1)
        with self.assertRaisesRegex(RuntimeError, "status (425|503)"):
            self.request_version("T0")
        self.assert_process_versions("T0", "T1")
        messages += stream
        self.assertEqual([hop["versions"] for hops in messages for hop in hops],
                         [["T0", "T0"]] * 2 * STREAM_MESSAGE_COUNT)

        self.fleet.wait_for_unload()
        self.assert_process_versions("T1")
        self.assertEqual(self.request_version(), "T1")
