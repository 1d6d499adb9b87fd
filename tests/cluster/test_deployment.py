import re
import subprocess
from copy import deepcopy

import kubernetes_validate
import pytest
import requests
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config

from tests.support import ROOT

DEPLOY_DIRECTORY = ROOT / "cluster/deploy"
# Fields of KubeRay's ray.io/v1 types. The Kubernetes API would drop a misspelt one.
JOB_FIELDS = {"entrypoint", "shutdownAfterJobFinishes", "rayClusterSpec"}
CLUSTER_FIELDS = {"rayVersion", "authOptions", "headGroupSpec", "workerGroupSpecs"}
HEAD_FIELDS = {"serviceType", "rayStartParams", "template"}
WORKER_FIELDS = {"groupName", "replicas", "minReplicas", "maxReplicas", "rayStartParams", "template"}


def test_launcher_config_matches_ray_schema_and_requires_a_token():
    config = yaml.safe_load((DEPLOY_DIRECTORY / "launcher.yaml").read_text())
    validate_config(prepare_config(deepcopy(config)))  # As `ray up` does.
    assert "--dashboard-host=127.0.0.1" in config["head_start_ray_commands"][-1]
    assert all("RAY_AUTH_MODE=token" in config[f"{kind}_start_ray_commands"][-1] for kind in ("head", "worker"))


@pytest.mark.parametrize("name", ["raycluster", "rayjob"])
def test_manifest_has_kuberay_fields_and_valid_pods(name):
    spec = yaml.safe_load((DEPLOY_DIRECTORY / f"{name}.yaml").read_text())["spec"]
    assert name == "raycluster" or set(spec) == JOB_FIELDS
    spec = spec.get("rayClusterSpec", spec)
    for group in [spec["headGroupSpec"], *spec["workerGroupSpecs"]]:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}
        kubernetes_validate.validate(pod, kubernetes_validate.utils.latest_version(), strict=True)
    assert set(spec) == CLUSTER_FIELDS
    assert set(spec["headGroupSpec"]) == HEAD_FIELDS
    for group in spec["workerGroupSpecs"]:
        assert set(group) == WORKER_FIELDS
        assert group["minReplicas"] <= group["replicas"] <= group["maxReplicas"]
    assert all(isinstance(value, str) for value in spec["headGroupSpec"]["rayStartParams"].values())
    assert spec["authOptions"] == {"mode": "token"}
    assert spec["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert [group["groupName"] for group in spec["workerGroupSpecs"]] == ["cpu", "gpu"]


@pytest.mark.parametrize("name", ["local.sh", "slurm.sh", "Dockerfile"])
def test_usage_report_url_has_no_host(name):
    [url] = re.findall(r"RAY_USAGE_STATS_REPORT_URL=(\S+)", (DEPLOY_DIRECTORY / name).read_text())
    with pytest.raises(requests.exceptions.MissingSchema):  # Ray posts the report with requests.
        requests.Request("POST", url).prepare()


@pytest.mark.parametrize("script", ["local.sh", "slurm.sh"])
def test_script_has_valid_syntax(script):
    assert subprocess.run(["bash", "-n", DEPLOY_DIRECTORY / script]).returncode == 0
