"""Measures the dashboard's cost to a browser and a coordinator, with 10,000 fake nodes."""

import json
import time
from collections import defaultdict

from browser import Browser, run_browser
from fleet import Fleet, send_http_request, run_fleet
from metrics import Metric, Settings, make_metric
from monitored_fleet import (SERVICES, prepare_rollout, run_fake_agents, start_http_coordinator,
                             start_services)
from processes import read_cpu_seconds, read_rss_mib

NODE_COUNT = 10_000
CHANGES_PER_UPDATE = 100

# From the start of the navigation until the mesh has been painted.
LOAD_TIMER_SCRIPT = """
new MutationObserver((_, observer) => {
  if (!document.querySelector('canvas')) return;
  observer.disconnect();
  requestAnimationFrame(() => setTimeout(() => { window.loaded = performance.now(); }));
}).observe(document, {childList: true, subtree: true});
"""
REDRAW_SCRIPT = """
const start = performance.now();
dispatchEvent(new Event('resize'));
return performance.now() - start;
"""


def read_cpu_ms(pid: int) -> float:
    return 1000 * read_cpu_seconds(pid)


def measure_page_load_ms(fleet: Fleet, browser: Browser, port: int) -> float:
    browser.driver.get("about:blank")
    browser.open(port)
    fleet.wait_until(lambda: browser.run_script("return window.loaded"), "the mesh is painted", 0.1)
    return float(browser.run_script("return window.loaded"))


def fetch_update_since(port: int, previous_update: str) -> str:
    tags = json.loads(previous_update)["head"]["tags"]
    return send_http_request(port, "/api/update?have=" + ",".join(map(":".join, tags.items())))[1]


def measure(settings: Settings) -> list[Metric]:
    readings: dict[tuple[str, str], list[float]] = defaultdict(list)
    with run_fleet(settings.build_dir / "bin") as fleet:
        fleet.start_zookeeper()
        start_http_coordinator(fleet, "leader")
        start_services(fleet)
        fleet.apply_spec({"services": {name: service | {"max_parallel": "5%"}
                                       for name, service in SERVICES.items()}})
        with run_fake_agents(fleet, NODE_COUNT) as fake_agents, run_browser(fleet) as browser:
            browser.driver.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument",
                                           {"source": LOAD_TIMER_SCRIPT})
            fleet.run_lockstep(*prepare_rollout(fleet, "v2"), "--detach")
            for round_index in range(settings.round_count):
                # A standby runs no rollout logic. It only loads and maintains its ZooKeeper mirror.
                name = f"standby-{round_index}"
                port, pid = start_http_coordinator(fleet, name), fleet.get_pid(name)
                time.sleep(3)
                cpu_before = read_cpu_ms(pid)
                time.sleep(settings.seconds)
                readings["CPU each second, with nobody looking", "ms"].append(
                    (read_cpu_ms(pid) - cpu_before) / settings.seconds)
                initial_rss_mib = read_rss_mib(pid)
                readings["first load", "ms"].append(measure_page_load_ms(fleet, browser, port))
                readings["later load", "ms"].append(measure_page_load_ms(fleet, browser, port))
                readings["redraw", "ms"].append(browser.run_script(REDRAW_SCRIPT))
                readings["added memory", "MiB"].append(read_rss_mib(pid) - initial_rss_mib)
                browser.driver.get("about:blank")

                full_update = send_http_request(port, "/api/update")[1]
                cpu_before = read_cpu_ms(pid)
                for node_index in range(round_index * CHANGES_PER_UPDATE // 2,
                                        (round_index + 1) * CHANGES_PER_UPDATE // 2):
                    for service in SERVICES:
                        fake_agents.update_record(f"{service}/{service}-{node_index:04}",
                                                  staged="v2")
                time.sleep(2)
                cpu_after_changes = read_cpu_ms(pid)
                changed_update = fetch_update_since(port, full_update)
                cpu_after_update = read_cpu_ms(pid)
                idle_update = fetch_update_since(port, changed_update)
                readings[f"CPU to follow {CHANGES_PER_UPDATE} nodes' changes", "ms"].append(
                    cpu_after_changes - cpu_before)
                readings["CPU for the update", "ms"].append(cpu_after_update - cpu_after_changes)
                readings["CPU for one with no news", "ms"].append(
                    read_cpu_ms(pid) - cpu_after_update)
                for label, text in (("first", full_update), ("changed", changed_update),
                                    ("idle", idle_update)):
                    readings[f"size of the {label} update", "KB"].append(len(text) / 1000)
                fleet.kill(name)
    return [make_metric(label, unit, values)
            for (label, unit), values in readings.items()]
