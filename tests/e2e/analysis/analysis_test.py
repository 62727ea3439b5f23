"""The analysis of live traffic, with real sidecars and services that answer badly."""

import re
import signal

from build_paths import PROGRAMS_DIR
from fleet import DATASET, run_fleet, send_http_request
from process_test_case import ProcessTestCase
from scripted_fleet import Behavior, ScriptedFleet

# On a busy machine the requests may take longer to arrive than the default max_wait.
LONG_MAX_WAIT = {"max_wait": "10m"}


class Analysis(ProcessTestCase):
    def start_fleet(self, services, analysis, behavior=Behavior()):
        self.fleet = self.enterContext(run_fleet(PROGRAMS_DIR))
        self.fleet.start_zookeeper()
        self.fleet.start_coordinator("leader")
        self.fleet.wait_for_log("leader", "leading")
        self.chain = ScriptedFleet(self.fleet, services, 2, behavior, {"analysis": analysis})

    def start_load(self):
        self.chain.start_load(150)
        self.fleet.wait_until(lambda: self.read_metric("a2", "requests_total", "T0") >= 20,
                              "the stable version has traffic")

    def read_metric(self, node, name, version):
        text = send_http_request(self.chain.http_ports[node], "/metrics")[1]
        match = re.search(rf'^lockstep_agent_{name}{{.*version="{version}"}} (\S+)$', text, re.M)
        return float(match[1]) if match else 0

    def wait_for_blocker(self, text):
        self.fleet.wait_until(
            lambda: any(blocker["rule"] == "analysis" and text in blocker["reason"]
                        for blocker in self.chain.get_status()["holds"]),
            f"status says {text!r}")

    def assert_only_canaries_served(self):
        nodes = self.chain.get_first_request_times(self.chain.latest_version)
        self.assertEqual(sorted(node[0] for node in nodes), ["a", "b"])

    def test_a_good_version_passes_and_a_bad_one_is_rolled_back(self):
        self.start_fleet("ab", {**LONG_MAX_WAIT, "min_requests": 100, "warm_up": "1s",
                                "max_latency_ratio": 100})
        self.start_load()
        for error_kind in ("status", "header"):
            result = self.chain.try_rollout(Behavior(0.4, error_kind=error_kind))
            self.assertEqual(result.returncode, 1, result.stdout)
            self.assertRegex(result.stderr, r"was rolled back: the analysis found T\d worse: "
                                            r"at b, \d+ of \d+ requests")
            self.assert_only_canaries_served()
        self.assertGreaterEqual(sum(self.read_metric(node, "request_errors_total", "T2")
                                    for node in ("b1", "b2")), 20)
        result = self.chain.try_rollout(Behavior())
        self.assertEqual(result.returncode, 0, result.stderr)
        self.assertIn("the analysis found T3 no worse", result.stdout)
        self.assertIn("no worse", self.fleet.run_lockstep("history", DATASET))
        self.fleet.wait_until(lambda: "a,a" not in self.fleet.run_lockstep("tree"),
                              "the reports are deleted")

    def test_a_slow_version_is_rolled_back_after_its_warm_up(self):
        self.start_fleet("ab", {**LONG_MAX_WAIT, "warm_up": "2s"}, Behavior(0, 0.01))
        self.start_load()
        result = self.chain.try_rollout(Behavior(0, 1))
        self.assertRegex(result.stderr, r"found T1 worse: at b, .* took over")
        self.assert_only_canaries_served()

    def test_an_inconclusive_verdict_can_hold_the_rollout(self):
        self.start_fleet("a", LONG_MAX_WAIT)
        result = self.chain.try_rollout(Behavior())
        self.assertIn("the analysis of T1 was inconclusive: T0 had fewer than 10", result.stdout)

        self.chain.apply_spec({"analysis": {"on_inconclusive": "hold"}})
        self.fleet.run_lockstep(*self.chain.prepare_rollout_command(Behavior()), "--detach")
        self.wait_for_blocker("inconclusive")
        self.fleet.wait_until(lambda: self.chain.get_status()["services"][0]["done"] == 1,
                              "the canary serves")
        self.fleet.run_lockstep("resume", DATASET)
        self.fleet.wait_until(lambda: self.chain.get_status()["stable"] == "T2", "T2 is stable")

    def test_a_new_leader_continues_the_analysis(self):
        self.start_fleet("ab", {**LONG_MAX_WAIT, "min_requests": 100_000})
        self.start_load()
        self.fleet.start_coordinator("standby")
        self.fleet.run_lockstep(*self.chain.prepare_rollout_command(Behavior(0.4)), "--detach")
        self.fleet.wait_for_log("leader", "has a slot for T1")
        self.fleet.send_signal("leader", signal.SIGTERM)
        self.fleet.reap("leader")
        self.fleet.wait_until(
            lambda: "rolled back: the analysis" in self.fleet.run_lockstep("history", DATASET),
            "T1 is rolled back")
        self.assert_only_canaries_served()
