"""Two blue-green datasets on one node, which share its standby."""

import json
import shlex

from blue_green_case import BLUE_GREEN_SPEC
from build_paths import PROGRAMS_DIR
from fleet import HOST, is_listening, run_fleet, send_http_request
from http_transport import VERSION_HEADER
from process_table import ProcessCountMonitor
from process_test_case import ProcessTestCase
from scripted_fleet import SERVE_COMMAND

NODE = "a1"


class TwoDatasets(ProcessTestCase):
    def setUp(self):
        self.fleet = self.enterContext(run_fleet(PROGRAMS_DIR))
        self.gate_port = self.fleet.reserve_port()
        self.source = self.fleet.directory / "source"
        (self.source / "a").mkdir(parents=True)
        data_path = self.source / "a" / "data"
        data_path.write_text(json.dumps({"version": "any", "error_rate": 0, "latency_seconds": 0}))
        spec = {"services": {"a": {}}, "analysis": False, **BLUE_GREEN_SPEC}
        self.fleet.start_dev_coordinator(spec)
        self.fleet.apply_spec({**spec, "dataset": "model"})
        self.start_node(NODE, self.gate_port, '! grep -qs bad "$LOCKSTEP_DATA_PATH_MODEL/state"')
        self.fleet.wait_until(lambda: is_listening(self.gate_port), "the gate listens")

    def start_node(self, node, port, precondition):
        """The service exits at its start unless the shell command `precondition` succeeds."""
        paths = shlex.join([str(self.source / "a" / "data"), str(self.fleet.directory / "journal")])
        command = f'{precondition} && exec {shlex.join(SERVE_COMMAND)} "$PORT" {paths}'
        self.fleet.start_agent(node, "--dataset", "model", "--service", "a",
                               "--address", f"{HOST}:{port}", "--exec", command)
        self.fleet.wait_for_agents()

    def roll_out(self, dataset, version):
        self.fleet.run_lockstep("rollout", dataset, "--version", version, "--from", self.source)

    def request_versions(self, pinned_versions=None):
        """Returns the sorted entries of the response's version header, or None for a refusal."""
        status, _, headers = send_http_request(
            self.gate_port, "/", headers=pinned_versions and {VERSION_HEADER: pinned_versions})
        self.assertIn(status, (200, 425))
        return sorted(headers[VERSION_HEADER].split(", ")) if status == 200 else None

    def test_a_joiner_starts_with_both_datasets(self):
        self.roll_out("index", "T0")
        self.roll_out("model", "M0")
        self.gate_port = self.fleet.reserve_port()
        self.start_node("a2", self.gate_port,
                        '[ "$LOCKSTEP_VERSION_INDEX$LOCKSTEP_VERSION_MODEL" = T0M0 ]')
        self.fleet.wait_until(lambda: is_listening(self.gate_port) and self.request_versions(),
                              "the joiner serves")
        self.assertEqual(self.request_versions(), ["index=T0", "model=M0"])

    def test_a_bad_first_version_of_one_dataset_does_not_affect_the_other(self):
        self.roll_out("index", "T0")
        (self.source / "a" / "state").write_text("bad")
        result = self.fleet.try_lockstep("rollout", "model", "--version", "M0",
                                         "--from", self.source)
        self.assertEqual(result.returncode, 1, result.stdout)
        self.assertEqual(self.request_versions(), ["index=T0"])

    def test_a_node_has_at_most_two_processes(self):
        with ProcessCountMonitor(self.fleet.directory, [NODE]) as monitor:
            self.roll_out("index", "T0")
            self.roll_out("model", "M0")
            for number in (1, 2):
                index, model = f"index=T{number}", f"model=M{number}"
                previous_index, previous_model = f"index=T{number - 1}", f"model=M{number - 1}"
                self.roll_out("index", f"T{number}")
                self.assertEqual(self.request_versions(), [index, previous_model])
                self.assertEqual(self.request_versions(previous_index),
                                 [previous_index, previous_model])
                self.roll_out("model", f"M{number}")
                self.assertEqual(self.request_versions(), [index, model])
                self.assertEqual(self.request_versions(previous_model), [index, previous_model])
                self.assertIsNone(self.request_versions(previous_index))
        self.assertEqual(monitor.peak_counts, {NODE: 2})
        self.assertEqual([self.fleet.get_standbys("index"), self.fleet.get_standbys("model")],
                         [{}, {NODE: ("M1", "open")}])
