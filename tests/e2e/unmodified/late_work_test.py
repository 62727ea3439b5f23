"""Reloads that return early and work that outlives its caller, over HTTP and gRPC."""

import request_kinds
from build_paths import PROGRAMS_DIR
from fleet import run_fleet
from load import ClientProfile, Load
from mesh import Layer, Mesh
from process_test_case import ProcessTestCase

MAX_ROLLOUTS = 20


class LateWorkTests:
    """Each safeguard is also disabled once, to show that the test detects mixed versions."""

    def start_mesh(self, layers, spec=None, agent_flags=()):
        mesh = Mesh(self.enterContext(run_fleet(PROGRAMS_DIR)), layers, self.protocol)
        mesh.start(spec, {node: agent_flags for node in mesh.nodes})
        return mesh

    def roll_out_with_late_reloads(self, *agent_flags, **layer_options):
        mesh = self.start_mesh([Layer("a", 2, async_reload_count=2, **layer_options),
                                Layer("b", 2, async_reload_count=1, **layer_options)],
                               agent_flags=agent_flags)
        with Load(mesh, [ClientProfile(b"", keeps_alive=True, interval_seconds=0.005)]) as load:
            load.wait_for_version(mesh.roll_out())
            while agent_flags and not load.mixed_responses and len(mesh.versions) < MAX_ROLLOUTS:
                mesh.roll_out()
        return load, mesh

    def test_settle_time_covers_a_late_reload(self):
        load, mesh = self.roll_out_with_late_reloads()
        self.assertEqual([*load.failures, *load.mixed_responses, *mesh.find_mixed_requests()], [])

    def test_a_late_reload_mixes_without_settle_time(self):
        # On a busy machine, opening a node takes longer than the default delay.
        load, mesh = self.roll_out_with_late_reloads("--settle-time", "0", async_reload_seconds=2)
        self.assertTrue(load.mixed_responses and mesh.find_mixed_requests())

    def roll_out_during_abandoned_work(self, mesh, suffix=request_kinds.ABANDONED_SUFFIX):
        # An id for which an HTTP client resets its connection, which is an immediate abort.
        request_id = next(
            candidate for index in range(len(mesh.versions) * 100, 10_000)
            if request_kinds.is_abandoned_with_reset(candidate := f"load-0-{index}{suffix}"))
        # Sent directly to a gate, since a gateway would keep its connection to the gate open.
        mesh.transport.Client(mesh.nodes["a-1"].gate_port).abandon(
            request_id, request_kinds.encode_deadline())
        mesh.roll_out()
        return request_id

    def test_abort_grace_covers_abandoned_work(self):
        mesh = self.start_mesh([Layer("a", 2), Layer("b", 2)], {"abort_grace": "4s"})
        service_ids = []
        # On a busy machine, the work may pass its deadline before it calls.
        while service_ids != ["a", "b"]:
            self.assertLess(len(mesh.versions), MAX_ROLLOUTS)
            request_id = self.roll_out_during_abandoned_work(mesh)
            service_ids = [mesh.nodes[node].service_id for node, _, subject in mesh.read_journal()
                           if subject == request_id]
        self.assertEqual(mesh.find_mixed_requests(), [])

    def test_abandoned_work_mixes_without_abort_grace(self):
        mesh = self.start_mesh([Layer("a", 2), Layer("b", 2)], {"abort_grace": "0s"})
        while not mesh.find_mixed_requests():
            self.assertLess(len(mesh.versions), MAX_ROLLOUTS)
            self.roll_out_during_abandoned_work(mesh, request_kinds.CONTINUE_AFTER_SWAP_SUFFIX)


class Http(LateWorkTests, ProcessTestCase):
    protocol = "http"


class Grpc(LateWorkTests, ProcessTestCase):
    protocol = "grpc"
