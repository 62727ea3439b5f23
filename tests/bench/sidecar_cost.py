"""Measures wrk -> HAProxy -> HAProxy -> nginx, with the sidecars' rules and with no rules."""

import dataclasses
import re
import subprocess

from fleet import DATASET, HOST, Fleet, send_http_request, run_fleet
from metrics import Metric, Settings, compute_percentages
from nginx import start_nginx
from processes import read_cpu_seconds

CONNECTIONS = 32
PROXY_THREADS = 1

BARE_HAPROXY_CONFIG = """
global
  nbthread {threads}
  maxconn 1000
listen bare
  mode http
  http-reuse always
  timeout connect 1s
  timeout client 1h
  timeout server 1h
  bind {host}:{port}
{servers}"""


@dataclasses.dataclass
class ProxyChain:
    """A caller's HAProxy and those of its callees, and their results so far."""

    port: int
    pids: list[int]
    request_rates: list[float] = dataclasses.field(default_factory=list)
    cpu_microseconds_per_request: list[float] = dataclasses.field(default_factory=list)

    def run_round(self, seconds: int) -> None:
        before = self._read_cpu_seconds()
        request_count, rate = _run_wrk(self.port, seconds)
        self.request_rates.append(rate)
        self.cpu_microseconds_per_request.append(
            1e6 * (self._read_cpu_seconds() - before) / request_count)

    def _read_cpu_seconds(self) -> float:
        return sum(map(read_cpu_seconds, self.pids))


def _run_wrk(port: int, seconds: int) -> tuple[int, float]:
    report = subprocess.run(
        ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{seconds}s", f"http://{HOST}:{port}/"],
        check=True, capture_output=True, text=True).stdout
    totals = re.search(r"([1-9]\d*) requests in.*Requests/sec: +([\d.]+)", report, re.DOTALL)
    # An error response is cheaper than a success, and would inflate the throughput.
    if not totals or "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"requests failed:\n{report}")
    return int(totals[1]), float(totals[2])


def _is_responding(port: int) -> bool:
    try:
        return send_http_request(port, "/")[0] == 200
    except OSError:
        return False


def _start_haproxy(fleet: Fleet, name: str, upstream_ports: list[int]) -> ProxyChain:
    port = fleet.reserve_port()
    config = fleet.directory / f"{name}.cfg"
    servers = "".join(f"  server next{upstream} {HOST}:{upstream}\n" for upstream in upstream_ports)
    config.write_text(
        BARE_HAPROXY_CONFIG.format(threads=PROXY_THREADS, host=HOST, port=port, servers=servers))
    # A sidecar is a daemon with its own session, and Linux schedules CPU time by session.
    pid = fleet.start(name, "setsid", "/usr/sbin/haproxy", "-db", "-f", config)
    fleet.wait_until(lambda: _is_responding(port), f"{name} answers")
    return ProxyChain(port, [pid])


def _start_bare_chain(fleet: Fleet, backend_port: int, callee_count: int) -> ProxyChain:
    callee_proxies = [_start_haproxy(fleet, f"bare-callee-{index}", [backend_port])
                      for index in range(callee_count)]
    chain = _start_haproxy(fleet, "bare-caller", [gate.port for gate in callee_proxies])
    chain.pids += [gate.pids[0] for gate in callee_proxies]
    return chain


def _start_sidecar_chain(fleet: Fleet, backend_port: int, callee_count: int) -> ProxyChain:
    port = fleet.reserve_port()
    fleet.start_dev_coordinator({"services": {"caller": {"calls": ["callee"]}, "callee": {}}})
    flags_by_node = {f"callee-{index}": ["--service", "callee"] for index in range(callee_count)}
    # The caller has a gate too, as in a middle layer, which gives its call port the most rules.
    flags_by_node["caller"] = ["--service", "caller", "--call", f"callee={port}"]
    for name, flags in flags_by_node.items():
        fleet.start_agent(name, "--address", f"{HOST}:{fleet.reserve_port()}",
                          "--backend", backend_port, "--proxy-threads", PROXY_THREADS, *flags)
    fleet.wait_for_agents()
    fleet.run_lockstep("rollout", DATASET)
    fleet.wait_until(lambda: _is_responding(port), "the sidecars answer")
    return ProxyChain(port, [fleet.get_haproxy_pid(name) for name in flags_by_node])


def _compare_chains(settings: Settings, callee_count: int) -> list[Metric]:
    with run_fleet(settings.build_dir / "bin") as fleet:
        backend_port = start_nginx(fleet, "access_log off; keepalive_requests 1000000000;",
                                   "return 200 ok;")
        bare_chain, sidecar_chain = chains = [
            _start_bare_chain(fleet, backend_port, callee_count),
            _start_sidecar_chain(fleet, backend_port, callee_count)]
        for chain in chains:
            _run_wrk(chain.port, 1)  # Fills the connection pools.
        for _ in range(settings.round_count):
            for chain in chains:
                chain.run_round(settings.seconds)
            chains.reverse()  # Alternate the order.
    topology = f"1 to {callee_count}"
    return [
        Metric(f"bare_rate_{callee_count}", f"Bare HAProxy, {topology}", "req/s",
               bare_chain.request_rates),
        Metric(f"sidecar_rate_{callee_count}", f"Sidecars, {topology}", "req/s",
               sidecar_chain.request_rates),
        Metric(f"rate_ratio_{callee_count}", "  sidecars / bare", "%",
               compute_percentages(sidecar_chain.request_rates, bare_chain.request_rates),
               "at least 90"),
        Metric(f"cpu_ratio_{callee_count}", "  their CPU per request / bare", "%",
               compute_percentages(sidecar_chain.cpu_microseconds_per_request,
                                   bare_chain.cpu_microseconds_per_request)),
    ]


def measure(settings: Settings) -> list[Metric]:
    # Only with a second callee must the caller be ready to resend each request.
    return _compare_chains(settings, 1) + _compare_chains(settings, 2)
