"""A real multi-node Ray cluster on loopback, for tests that submit jobs."""

import json
import os
import secrets
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import psutil

from tests.support import ROOT, find_free_port, is_port_open, wait_until

# Ray's fake node provider requires this ID and type of the head.
HEAD_NODE_ID = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"
HEAD_NODE_TYPE = "ray.head.default"
FAKE_PROVIDER = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
RAY = str(Path(sys.executable).with_name("ray"))
# `ray start` joins no head if multi-node clusters are disabled, and uses the external address if they are enabled.
JOIN_ON_LOOPBACK_SCRIPT = """
from ray._private import ray_constants, services
from ray.scripts.scripts import main
ray_constants.ENABLE_RAY_CLUSTER = True
services.get_node_ip_address = lambda *_, **__: "127.0.0.1"
main()
"""


def kill_process_tree(root_process):
    with suppress(psutil.Error):
        for process in [root_process, *root_process.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


class LoopbackCluster:
    """Nodes of one CPU each, with token authentication and `home_directory` as their HOME."""

    def __init__(self, home_directory):
        # A Ray head requests no cloud metadata if this file exists.
        (home_directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        self.port = find_free_port()
        self.dashboard_port = find_free_port()
        self.processes = []
        self.cpu_count = 0
        self.environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {
            "HOME": str(home_directory),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(16),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "GLOO_SOCKET_IFNAME": "lo",
        }

    def start_process(self, command, **popen_options):
        process = psutil.Popen(command, env=self.environment, start_new_session=True, **popen_options)
        self.processes.append(process)
        return process

    def start_head(self, cpu_count=1, extra_flags=()):
        flags = [
            "--head",
            f"--port={self.port}",
            f"--dashboard-port={self.dashboard_port}",
            f"--ray-client-server-port={find_free_port()}",
            *extra_flags,
        ]
        self._start_node([RAY], flags, cpu_count)
        wait_until(lambda: is_port_open(self.dashboard_port))

    def start_autoscaling_head(self, worker_resources, max_worker_count):
        """Start a head without CPUs, whose autoscaler starts worker nodes on this machine."""
        head_type = {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0}
        worker_type = {"resources": worker_resources, "node_config": {}, "max_workers": max_worker_count}
        provider = {
            "type": "external",
            "module": FAKE_PROVIDER,
            "gcs_address": f"127.0.0.1:{self.port}",
            "head_node_id": HEAD_NODE_ID,
        }
        provider |= {"use_node_id_as_ip": True, "disable_node_updaters": True, "disable_launch_config_check": True}
        config = {
            "cluster_name": "test",
            "max_workers": max_worker_count,
            "provider": provider | {"launch_multiple": True},
            "available_node_types": {HEAD_NODE_TYPE: head_type, "worker": worker_type},
            "head_node_type": HEAD_NODE_TYPE,
            "file_mounts": {},
            "cluster_synced_files": [],
            **{f"{prefix}_commands": [] for prefix in ("setup", "head_setup", "worker_setup", "initialization")},
            **{f"{kind}_start_ray_commands": [] for kind in ("head", "worker")},
        }
        config_path = Path(self.environment["HOME"], "autoscaling.json")
        config_path.write_text(json.dumps(config))
        self.environment |= {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
            "RAY_NODE_TYPE_NAME": HEAD_NODE_TYPE,
            "RAY_CLOUD_INSTANCE_ID": HEAD_NODE_ID,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": HEAD_NODE_ID,
        }
        self.start_head(0, [f"--autoscaling-config={config_path}"])

    def list_train_runs(self):
        """Return the runs on the dashboard's Train page."""
        headers = {"Authorization": f"Bearer {self.environment['RAY_AUTH_TOKEN']}"}
        url = f"http://127.0.0.1:{self.dashboard_port}/api/train/v2/runs/v1"
        return httpx.get(url, headers=headers, timeout=60, trust_env=False).json()["train_runs"]

    def start_worker_node(self, command_prefix=()):
        program = [*command_prefix, sys.executable, "-c", JOIN_ON_LOOPBACK_SCRIPT]
        return self._start_node(program, [f"--address=127.0.0.1:{self.port}"], 1)

    def submit_job(self, *arguments):
        submit_command = [RAY, "job", "submit", f"--address=http://127.0.0.1:{self.dashboard_port}", "--working-dir=."]
        command = [*submit_command, "--", "python", "-m", "plumeforge", *map(str, arguments)]
        return self.start_process(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def close(self):
        for process in self.processes:
            kill_process_tree(process)

    def _start_node(self, program, flags, cpu_count):
        resource_flags = [f"--num-cpus={cpu_count}", "--object-store-memory=200000000"]
        port_flags = [f"--{name}={find_free_port()}" for name in ("dashboard-agent-listen-port", "metrics-export-port")]
        command = [*program, "start", "--block", *resource_flags, *port_flags, *flags]
        node = self.start_process(command, stdout=subprocess.DEVNULL)
        self.cpu_count += cpu_count
        if cpu_count:
            self._wait_for_cpus(self.cpu_count)
        return node

    def _wait_for_cpus(self, cpu_count):
        def get_status():
            command = [RAY, "status", f"--address=127.0.0.1:{self.port}"]
            return subprocess.run(command, env=self.environment, capture_output=True, text=True).stdout

        wait_until(lambda: is_port_open(self.port))
        wait_until(lambda: f"/{cpu_count}.0 CPU" in get_status())
