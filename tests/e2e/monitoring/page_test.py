"""The dashboard as rendered in a browser."""

import json
import re
import signal
import unittest

from selenium.webdriver import ActionChains

from browser import run_browser
from build_paths import PROGRAMS_DIR
from fleet import DATASET, send_http_request, run_fleet
from monitored_fleet import (NODES, SERVICES, prepare_rollout, run_fake_agents,
                             start_http_coordinator, start_services)
from scripted_fleet import Behavior, ScriptedFleet

UNTRUSTED_HTML = (
    '<img src=x onerror="document.title=1"><script>document.title=2</script><b>bold</b>')


class Page(unittest.TestCase):
    def setUp(self):
        self.fleet = self.enterContext(run_fleet(PROGRAMS_DIR))
        self.fleet.start_zookeeper()
        self.port = start_http_coordinator(self.fleet, "leader")
        self.page = self.enterContext(run_browser(self.fleet))

    def list_nodes_on_version(self, version):
        return sorted(self.page.query_all(f'.cell[data-version="{version}"] .chip b'))

    def list_pairings(self):
        return sorted(self.page.query_all("#pairings title", "textContent"))

    def test_follows_a_rollout_and_a_rollback(self):
        fleet, page = self.fleet, self.page
        page.open(self.port)
        page.wait_for_text("#notice", "There are no datasets")
        fleet.apply_spec({"services": SERVICES})
        page.wait_for_text("h1", "no version yet")
        start_services(fleet)
        page.wait_for_text("h1", "steady v1")
        self.assertEqual(self.list_nodes_on_version("v1"), list(NODES))
        self.assertEqual(self.list_pairings(), ["a → b is paired on v1"])

        fleet.apply_spec({"services": SERVICES, "steps": [{"to": 1, "hold": "manual"}]})
        hang_file = fleet.directory / "hang-v2"
        hang_file.touch()
        fleet.run_lockstep(*prepare_rollout(fleet, "v2"), "--detach")
        fleet.wait_until(lambda: page.get_text("#mesh").count("swapping") == 2, "two nodes swap",
                         0.05)
        self.assertIn("rolling out v1 → v2", page.get_text("h1"))
        self.assertEqual(page.get_text("#headroom"), "50% capacity, floor 50%")
        hang_file.unlink()

        page.wait_for_text("#holds", f"To go on: run lockstep resume {DATASET}")
        self.assertEqual([node[0] for node in self.list_nodes_on_version("v2")], ["a", "b"])
        self.assertEqual(self.list_pairings(), ["a → b is paired on v1", "a → b is paired on v2"])
        self.assertEqual(page.get_text('.version[data-version="v2"] span'), "target · 50% capacity")
        page.wait_for_element("#znodes summary").click()
        page.wait_for_text("#tree", f"updated (1) {DATASET} = v1")

        fleet.run_lockstep("resume", DATASET)
        page.wait_for_text("h1", "steady v2")
        page.wait_for_text("#tree", f"updated (1) {DATASET} = v2")
        self.assertEqual(self.list_nodes_on_version("v2"), list(NODES))
        self.assertEqual(page.get_text("#holds"), "")
        self.assertEqual(page.query_all("#capacity g title", "textContent"), ["v1", "v2"])

        # The rollback is automatic, and its reload hook hangs too.
        hang_file.touch()
        error_message = f"{UNTRUSTED_HTML} from https://me:hunter2@example.com/v3?signature=hunter2"
        fleet.run_lockstep(*prepare_rollout(fleet, "v3", error_message), "--detach")
        page.wait_for_text("h1", "rolling back")
        page.wait_for_text("#holds .output",
                           f"{UNTRUSTED_HTML} from https://(hidden)@example.com/v3?(hidden)")
        hang_file.unlink()
        page.wait_for_text("h1", "steady v2")
        self.assertEqual(self.list_nodes_on_version("v2"), list(NODES))
        self.assertIn("v3 was rolled back: b/b", page.get_text("#holds"))
        self.assertIn(UNTRUSTED_HTML, page.get_text("#history"))

        page.wait_for_element('[data-path="/lockstep"]').click()
        page.wait_for_element('[data-path="/lockstep/history"]').click()
        page.wait_for_element(f'[data-path="/lockstep/history/{DATASET}"]').click()
        page.wait_for_text("#tree", "<b>bold</b>")
        self.assertEqual(page.query_all("main img, body script, .output *, .value *"), [])
        self.assertNotIn("hunter2", page.get_text("body"))
        self.assertEqual(page.driver.title, f"{DATASET}: steady · Lockstep")
        self.assertEqual(page.read_errors(), [])

    def read_request_counter(self, port):
        metrics = send_http_request(port, "/metrics")[1]
        return sum(map(float, re.findall(r"^lockstep_agent_requests_total{.*} (\S+)$", metrics,
                                         re.MULTILINE)))

    def test_keeps_the_traffic_of_a_bad_version_until_the_next_rollout(self):
        fleet, page = self.fleet, self.page
        # Only the error rate can end the analysis.
        scripted_fleet = ScriptedFleet(fleet, "ab", 2, spec={"analysis": {
            "max_wait": "10m", "min_requests": 100_000, "max_latency_ratio": 100}})
        scripted_fleet.start_load(150)
        fleet.wait_until(lambda: self.read_request_counter(scripted_fleet.http_ports["a2"]) >= 20,
                         "the stable version has traffic")
        result = scripted_fleet.try_rollout(Behavior(error_rate=0.4))
        self.assertEqual(result.returncode, 1, result.stdout)

        # The coordinator has recorded the traffic without a client.
        page.open(self.port)
        page.wait_for_text("h1", "steady T0")
        page.wait_for_text("#traffic h2", "of the last rollout (rolled back)")
        self.assertRegex(page.get_text("#verdict"), r"T1: worse · at b, \d+ of \d+ requests")
        self.assertEqual(page.query_all("#traffic figcaption"), [
            "a · Error rate", "a · Latency (p90)", "b · Error rate", "b · Latency (p90)"])
        self.assertRegex(page.get_text('#traffic [data-service="b"] [data-role="target"]'),
                         r"^target T1: [1-9][\d.]*% \(.* requests\) target T1: ≤ [\d.]+ m?s$")
        self.assertIn("stable T0: 0% (0 of",
                      page.get_text('#traffic [data-service="b"] [data-role="stable"]'))
        for role in ("stable", "target"):
            self.assertEqual(len(page.query_all(f'#traffic .chart .{role}[d^="M"]', "id")), 4)

        # min_requests keeps this rollout at its canaries, whose reports are in the tree.
        fleet.run_lockstep(*scripted_fleet.prepare_rollout_command(Behavior()), "--detach")
        page.wait_for_text("#verdict", "T2: no verdict yet")
        page.wait_for_text('#traffic [data-service="b"]', "target T2: ≤")
        self.assertNotIn("T1", page.get_text("#traffic"))
        page.wait_for_element("#znodes summary").click()
        for path in ("/lockstep", "/lockstep/statistics", f"/lockstep/statistics/{DATASET}"):
            page.wait_for_element(f'[data-path="{path}"]').click()
        page.wait_for_text("#tree", "b,b2")
        self.assertEqual(page.read_errors(), [])

    def test_opens_on_an_outage(self):
        fleet, page = self.fleet, self.page
        fleet.apply_spec({"dataset": "earlier", "services": {"other": {}}})
        start_services(fleet)
        for node in NODES[2:]:
            fleet.run_lockstep("node", "drain", f"b/{node}", "--force")
        page.open(self.port)
        page.wait_for_text("h1", f"{DATASET} ! catching up, short of capacity")
        metrics = send_http_request(self.port, "/metrics")[1]
        self.assertIn(f'lockstep_below_floor{{dataset="{DATASET}"}} 1', metrics)
        self.assertIn('lockstep_below_floor{dataset="earlier"} 0', metrics)

    def test_reports_a_lost_connection(self):
        fleet, page = self.fleet, self.page
        start_services(fleet)
        page.open(start_http_coordinator(fleet, "standby"))
        page.wait_for_text("#contact", "from a standby")
        self.assertEqual(self.list_nodes_on_version("v1"), list(NODES))
        fleet.kill("leader")
        page.wait_for_text("#contact", "from the leader")

        # A stopped process still accepts connections, so only a timeout can detect it.
        fleet.send_signal("standby", signal.SIGSTOP)
        page.wait_for_text("#banner", "Lost contact with the coordinator")
        self.assertNotIn("live", page.get_text("#contact"))
        self.assertEqual(self.list_nodes_on_version("v1"), list(NODES))
        fleet.send_signal("standby", signal.SIGCONT)
        page.wait_for_text("#contact", "live")
        self.assertEqual(page.get_text("#banner"), "")

        fleet.kill("zookeeper")
        page.wait_for_text("#banner", "lost contact with ZooKeeper")
        self.assertIn("What you see is from", page.get_text("#banner"))

    def test_stays_usable_with_many_nodes(self):
        fleet, page = self.fleet, self.page
        start_services(fleet)
        fake_agents = self.enterContext(run_fake_agents(fleet, 10_000))
        page.open(self.port)
        page.wait_for_text("#done", "10,000 of 10,000")
        self.assertLess(len(page.query_all("*", "id")), 1000)

        fake_agents.update_record("b/b-4321", phase="closed", dirty=True, failure={
            "version": "v1", "message": "it broke", "output": UNTRUSTED_HTML, "excused": False,
            "noted": True})
        fake_agents.update_record("a/a-0007", "presence", fetch={
            "version": "v1", "stage": "transferring", "done": 1 << 30, "total": 4 << 30,
            "rate": 1 << 20, "trouble": ""})
        page.wait_for_text('.cell[data-service="b"]', "1 failed 4,999 serving")
        page.wait_for_text("#fetches", "1.0 GiB of 4.0 GiB")

        # Failed nodes are drawn first.
        canvas = page.wait_for_element('.cell[data-service="b"] canvas')
        page.run_script("arguments[0].scrollIntoView({block: 'center'})", canvas)
        ActionChains(page.driver).move_to_element_with_offset(
            canvas, 3 - canvas.size["width"] // 2, 3 - canvas.size["height"] // 2).click().perform()
        page.wait_for_text("#node", "b/b-4321 FAILED")
        self.assertEqual(page.get_text("#node .output"), UNTRUSTED_HTML)
        page.wait_for_element("#find-node").send_keys("a-123")
        page.wait_for_text("#matches", "10 nodes found")
        page.wait_for_element('#matches [data-node="a/a-1234"]').click()
        page.wait_for_text("#node", "a/a-1234 serving v1")

        tags = json.loads(send_http_request(self.port, "/api/update")[1])["head"]["tags"]
        update = send_http_request(self.port, f"/api/update?have=roster:{tags['roster']}")[1]
        self.assertNotIn("a-1234", update)
        self.assertLess(len(update), 64_000)
        self.assertLess(len(send_http_request(self.port, "/metrics")[1].splitlines()), 100)

        fake_agents.update_record("a/a-0007", phase="no such phase")
        page.wait_for_text("h1", "damaged")
        self.assertIn(f"/lockstep/nodes/{DATASET}/a/a-0007", page.get_text("#holds"))
        self.assertEqual(page.read_errors(), [])
