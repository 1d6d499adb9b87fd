"""Environment variables that stop libraries from sending telemetry or calling a metadata address."""

import os

TELEMETRY_ENV_VARS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # A head posts one report even when opted out.
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "ORT_DISABLE_TELEMETRY": "1",
    "NNCF_CI": "1",
    "YOLO_OFFLINE": "true",
    "YOLO_AUTOINSTALL": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
}


def disable_telemetry() -> None:
    """Set those of `TELEMETRY_ENV_VARS` that are unset. Libraries read them on import."""
    for name, value in TELEMETRY_ENV_VARS.items():
        os.environ.setdefault(name, value)
