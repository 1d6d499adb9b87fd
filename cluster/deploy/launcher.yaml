# Ray's cluster launcher, for machines that you can ssh to:
#   RAY_AUTH_MODE=token ray get-auth-token --generate
#   ray up cluster/deploy/launcher.yaml
#   ray dashboard cluster/deploy/launcher.yaml     # an ssh tunnel to 127.0.0.1:8265
cluster_name: plumeforge
provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS]
auth:
  ssh_user: USER
  ssh_private_key: ~/.ssh/KEY  # The head gets a copy, with which it starts the workers.
docker:
  image: REGISTRY/plumeforge
  container_name: plumeforge
  run_options: ["--volume=/shared:/shared", "--shm-size=8g", "--env=NVIDIA_VISIBLE_DEVICES=all"]
min_workers: 1
max_workers: 1
file_mounts:
  ~/.ray/auth_token: ~/.ray/auth_token
head_start_ray_commands:
  - ray stop
  - >-
    RAY_AUTH_MODE=token ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - RAY_AUTH_MODE=token ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
