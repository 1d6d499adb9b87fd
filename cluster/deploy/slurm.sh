#!/usr/bin/env bash
# A Ray cluster for one command. From an activated environment, on a shared file system:
#   sbatch --nodes=2 --gpus-per-node=4 cluster/deploy/slurm.sh run lookouts --out runs/lookouts data.root=DATA
#SBATCH --job-name=plumeforge
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=16
#SBATCH --time=24:00:00
set -euo pipefail

RAY_AUTH_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0
# A Ray head posts one usage report even when opted out. With this URL it has nowhere to send it.
export RAY_USAGE_STATS_REPORT_URL=disabled
mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
port=$((20000 + SLURM_JOB_ID % 10000))  # Another job's head may be on the same node.
export RAY_ADDRESS="${nodes[0]}:$port"
# Slurm 22.05 to 23.11 doesn't pass sbatch's --cpus-per-task on to srun.
step_flags=(--nodes=1 --ntasks=1 --cpus-per-task="$SLURM_CPUS_PER_TASK")
node_flags=(--block --num-cpus "$SLURM_CPUS_PER_TASK")

# A Ray head requests no cloud metadata if this file is in its home directory.
head_home=$(mktemp -d)
echo 'provider: {type: local}' >"$head_home/ray_bootstrap_config.yaml"
trap 'kill $(jobs -p); rm -r "$head_home"' EXIT

srun "${step_flags[@]}" --nodelist="${nodes[0]}" env -u RAY_ADDRESS HOME="$head_home" \
  ray start --head --port="$port" --dashboard-host=127.0.0.1 --disable-usage-stats "${node_flags[@]}" &
timeout 120 bash -c 'until ray health-check; do sleep 2; done'
for worker in "${nodes[@]:1}"; do
  srun "${step_flags[@]}" --nodelist="$worker" ray start --address="$RAY_ADDRESS" "${node_flags[@]}" &
done
# Workers are allocated on the nodes that are alive at the start, so wait for all of them.
timeout 300 python -c "
import ray, time
ray.init()
while len(ray.nodes()) < ${#nodes[@]}: time.sleep(1)"

plumeforge "$@"
