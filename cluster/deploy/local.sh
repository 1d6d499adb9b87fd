#!/usr/bin/env bash
# A Ray head and an MLflow server on loopback: `up`, `submit PLUMEFORGE-ARGUMENTS...` and `down`.
set -euo pipefail
state_directory=$(realpath -m "${PLUMEFORGE_CLUSTER:-runs/cluster}")
ray_url=http://127.0.0.1:8265
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH="$state_directory/token"
export RAY_USAGE_STATS_ENABLED=0 MLFLOW_DISABLE_TELEMETRY=true MLFLOW_TRACKING_URI=http://127.0.0.1:5000
# A Ray head posts one usage report even when opted out. With this URL it has nowhere to send it.
export RAY_USAGE_STATS_REPORT_URL=disabled

start_service() {
  local name=$1
  shift
  setsid "$@" >"$state_directory/$name.log" 2>&1 </dev/null &
  echo $! >"$state_directory/$name.pid"
}

wait_for_port() {
  local name=$1
  local port=$2
  for _ in $(seq 180); do
    kill -0 "$(cat "$state_directory/$name.pid")" 2>/dev/null || break
    (exec 3<>"/dev/tcp/127.0.0.1/$port") 2>/dev/null && return
    sleep 0.5
  done
  echo "$name didn't start: see $state_directory/$name.log" >&2
  exit 1
}

case "${1:-}" in
up)
  [ ! -e "$state_directory/ray.pid" ] || { echo "The cluster is already running; run: $0 down" >&2; exit 1; }
  mkdir -p "$state_directory/home"
  (umask 077 && od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$RAY_AUTH_TOKEN_PATH")
  # A Ray head requests no cloud metadata if this file is in its home directory.
  echo 'provider: {type: local}' >"$state_directory/home/ray_bootstrap_config.yaml"
  start_service mlflow env MLFLOW_SERVER_ENABLE_JOB_EXECUTION=false mlflow server --host 127.0.0.1 --port 5000 --workers 1 \
    --backend-store-uri "sqlite:///$state_directory/mlflow.db" --artifacts-destination "$state_directory/artifacts"
  # With multi-node clusters disabled, Ray listens on loopback and not on the external address.
  start_service ray env HF_HOME="${HF_HOME:-$HOME/.cache/huggingface}" PLUMEFORGE_HOME="${PLUMEFORGE_HOME:-$HOME/plumeforge}" \
    HOME="$state_directory/home" RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 GLOO_SOCKET_IFNAME=lo \
    ray start --head --block --dashboard-host 127.0.0.1 --disable-usage-stats
  wait_for_port ray 8265
  wait_for_port mlflow 5000
  echo "Ray is at $ray_url, with its token in $RAY_AUTH_TOKEN_PATH. MLflow is at $MLFLOW_TRACKING_URI."
  ;;
submit)
  shift
  ray job submit --address "$ray_url" --working-dir . -- python -m plumeforge "$@"
  ;;
down)
  for pid_file in "$state_directory"/*.pid; do
    [ -e "$pid_file" ] || continue
    # Ray takes up to half a minute to free its ports.
    kill -- "-$(cat "$pid_file")" 2>/dev/null && timeout 60 tail --pid="$(cat "$pid_file")" -f /dev/null || true
    rm "$pid_file"
  done
  ;;
*)
  echo "usage: $0 up | submit PLUMEFORGE-ARGUMENTS... | down" >&2
  exit 2
  ;;
esac
