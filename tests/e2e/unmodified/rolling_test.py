"""Rolls meshes of unmodified servers under load."""

import contextlib
import os
import unittest

import grpc

import grpc_transport
from build_paths import PROGRAMS_DIR
from fleet import DATASET, HOST, run_fleet
from load import Load
from mesh import GATEWAY, Layer, Mesh
from relay import Relay

THREE_LAYERS = [Layer("a", 2), Layer("b", 4), Layer("c", 3)]
TWO_LAYERS = [Layer("a", 2), Layer("b", 2)]

# For longer manual runs: overrides for each case's rollout count and for the delayed caller.
ROLLOUT_COUNT_OVERRIDE = int(os.environ.get("LOCKSTEP_ROLLOUTS", 0))
DELAYED_CALLER = os.environ.get("LOCKSTEP_DELAYED", GATEWAY)


@contextlib.contextmanager
def create_mesh(layers, protocol="http"):
    with run_fleet(PROGRAMS_DIR) as fleet:
        yield Mesh(fleet, layers, protocol)


class MeshTest(unittest.TestCase):
    maxDiff = None

    def roll_out_and_check(self, mesh, rollout_count):
        with Load(mesh) as load:
            load.wait_for_version(mesh.versions[-1])
            for _ in range(ROLLOUT_COUNT_OVERRIDE or rollout_count):
                load.wait_for_version(mesh.roll_out())
        print(f"{len(mesh.versions) - 1} rollouts, {load.format_summary()}")
        self.assertEqual(load.failures[:5], [])
        self.assertEqual(load.mixed_responses[:5], [])
        self.assertEqual(load.find_duplicate_executions()[:5], [])

    def roll_out_until(self, mesh, is_fault_detected):
        """For a deliberately broken mesh. Nearly every rollout triggers the fault."""
        with Load(mesh) as load:
            while not is_fault_detected(load):
                self.assertLess(len(mesh.versions), 50, "the fault was not detected")
                mesh.roll_out()
        print(f"{len(mesh.versions) - 1} rollouts, {load.format_summary()}")
        return load


class Http(MeshTest):
    def test_three_layers_roll(self):
        with create_mesh(THREE_LAYERS) as mesh:
            mesh.start()
            self.roll_out_and_check(mesh, 20)

    def test_bypassing_the_sidecars_mixes_versions(self):
        with create_mesh(TWO_LAYERS) as mesh:
            mesh.start(bypass_targets={"a-1": "b-2", "a-2": "b-1"})
            self.roll_out_until(mesh, lambda load: load.mixed_responses)


class Grpc(MeshTest):
    def test_three_layers_roll(self):
        with create_mesh(THREE_LAYERS, "grpc") as mesh:
            mesh.start()
            self.roll_out_and_check(mesh, 20)

    def test_status_codes_are_preserved(self):
        with create_mesh(TWO_LAYERS, "grpc") as mesh:
            mesh.start()
            for code in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.UNAVAILABLE):
                with self.subTest(f"the service's own {code.name} passes, and is not retried"):
                    error, executing_services = self.call_expecting_error(
                        mesh, mesh.gateway_port, grpc_transport.FAILURE_PREFIX + code.name)
                    self.assertEqual((error.code(), error.details()),
                                     (code, grpc_transport.SERVICE_ERROR_DETAILS))
                    self.assertEqual(executing_services, ["a", "b"])

            refusals = {
                "unknown-version": (mesh.gateway_port, [("lockstep-version", f"{DATASET}=T9")]),
                "unstamped-at-inner-gate": (mesh.nodes["b-1"].gate_port, None),
            }
            for name, (port, metadata) in refusals.items():
                with self.subTest(name):
                    error, executing_services = self.call_expecting_error(mesh, port, name,
                                                                          metadata)
                    self.assertEqual(error.code(), grpc.StatusCode.UNAVAILABLE)
                    # A broken connection would read as UNAVAILABLE too.
                    self.assertIn("lockstep", error.details())
                    self.assertEqual(executing_services, [])

    def call_expecting_error(self, mesh, port, request_id, metadata=None):
        """Returns the error, and the layers that ran the request."""
        with contextlib.closing(grpc_transport.Client(port)) as client:
            with self.assertRaises(grpc.RpcError) as caught:
                client.call(request_id, metadata=metadata)
        return caught.exception, [mesh.nodes[node].service_id
                                  for node, _, subject in mesh.read_journal()
                                  if subject == request_id]


class DelayedCaller(MeshTest):
    @contextlib.contextmanager
    def run_delayed_mesh(self, caller, spec=None):
        with create_mesh(THREE_LAYERS) as mesh:
            with contextlib.closing(Relay(mesh.fleet.zookeeper_port)) as relay:
                flags = ["--zk", f"{HOST}:{relay.port}", "--session-timeout", "2m"]
                mesh.start(spec, agent_flags={caller: flags})
                relay.delay_seconds = 5
                try:
                    yield mesh, relay
                finally:
                    relay.delay_seconds = 0

    def test_is_waited_for(self):
        with self.run_delayed_mesh(DELAYED_CALLER, {"withdraw_timeout": "2s"}) as (mesh, relay):
            self.roll_out_and_check(mesh, 1)
            self.assertGreater(relay.delayed_bytes, 0)

    def test_loses_requests_but_mixes_none_if_not_waited_for(self):
        spec = {"withdraw_timeout": "0s", "drain_timeout": "2s"}
        with self.run_delayed_mesh(GATEWAY, spec) as (mesh, _):
            load = self.roll_out_until(mesh, lambda load: load.failures)
            self.assertEqual(load.mixed_responses[:5], [])
            self.assertEqual(load.find_duplicate_executions()[:5], [])


class Shards(MeshTest):
    def test_every_shard_stays_reachable(self):
        with create_mesh([Layer("a", 3), Layer("b", replica_count=3, shard_count=4)]) as mesh:
            mesh.start()
            self.roll_out_and_check(mesh, 5)
            self.check_journal_invariants(mesh)

    def check_journal_invariants(self, mesh):
        """Load only samples the states. The journal has every drain and undrain, in order."""
        serving_versions = {}
        drain_count = 0
        for name, event, version in mesh.read_journal():
            if event == "undrain":
                serving_versions[name] = version
            elif event == "drain":
                del serving_versions[name]
                drain_count += 1
            else:
                continue
            available = {(mesh.nodes[node].service_id, node_version)
                         for node, node_version in serving_versions.items()}
            required = {(callee, node_version) for node, node_version in serving_versions.items()
                        for callee in mesh.nodes[node].callees}
            self.assertEqual(required - available, set(), f"unreachable after {event} of {name}")
            if drain_count:
                self.assertEqual({service_id for service_id, _ in available}, set(mesh.service_ids),
                                 f"all replicas are closed after {event} of {name}")
        self.assertEqual(drain_count, len(mesh.nodes) * (len(mesh.versions) - 1))
