"""The analysis of live traffic in a blue-green rollout."""

from blue_green_case import BLUE_GREEN_SPEC
from build_paths import PROGRAMS_DIR
from fleet import run_fleet, send_http_request
from http_transport import VERSION_HEADER
from process_test_case import ProcessTestCase
from scripted_fleet import Behavior, ScriptedFleet


class BadAnswers(ProcessTestCase):
    def send_request(self):
        """Returns the status and the version header of the response."""
        status, _, headers = send_http_request(self.chain.gateway_port, "/")
        return status, headers[VERSION_HEADER]

    def test_are_rolled_back_at_a_tenth_of_the_traffic(self):
        fleet = self.enterContext(run_fleet(PROGRAMS_DIR))
        fleet.start_zookeeper()
        fleet.start_coordinator("leader")
        analysis = {"max_wait": "10m", "min_requests": 100_000, "max_latency_ratio": 1000}
        self.chain = ScriptedFleet(fleet, "ab", 1, spec={**BLUE_GREEN_SPEC, "analysis": analysis},
                                   exec_start_seconds=0)
        self.chain.start_load(100)
        fleet.wait_until(lambda: self.send_request() == (200, "index=T0"), "T0 responds")
        responses = [self.send_request() for _ in range(50)]  # The analysis needs a baseline.

        fleet.run_lockstep(*self.chain.prepare_rollout_command(Behavior(error_rate=1)), "--detach")
        fleet.wait_until(lambda: self.chain.get_first_request_times("T1"), "T1 has traffic")
        target_shares = set()

        def sample_until_rolled_back():
            responses.extend(self.send_request() for _ in range(50))
            status = self.chain.get_status()
            target_shares.add(round(status["traffic"].get("T1", 0), 2))
            return status["setback"] and status["setback"]["outcome"] == "rolled back"

        fleet.wait_until(sample_until_rolled_back, "T1 is rolled back")
        self.assertIn("the analysis found T1 worse: at b",
                      self.chain.get_status()["setback"]["reason"])
        self.assertEqual(max(target_shares), 0.1)
        self.assertLessEqual(set(responses), {(200, "index=T0"), (500, "index=T1")})
        self.assertLess(responses.count((500, "index=T1")) / len(responses), 0.2)
        fleet.wait_for_unload()
        self.assertEqual({self.send_request() for _ in range(50)}, {(200, "index=T0")})
