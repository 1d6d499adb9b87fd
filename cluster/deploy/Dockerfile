# From the repository's root: docker build -f cluster/deploy/Dockerfile -t plumeforge .
# torch's wheel brings its own CUDA libraries, so one image serves CPU and GPU nodes.
FROM python:3.14-slim-bookworm
COPY pipelines/blender/libraries.txt /tmp/
# Ray's cluster launcher starts workers by ssh and rsync from the head's container.
RUN apt-get update \
 && apt-get install -y --no-install-recommends openssh-client procps rsync wget $(cut -d' ' -f1 /tmp/libraries.txt) \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --create-home --uid 1000 plumeforge \
 && python -m venv /opt/plumeforge && chown -R plumeforge /opt/plumeforge \
 && echo 'PATH=/opt/plumeforge/bin:$PATH' > /etc/profile.d/plumeforge.sh
USER 1000
WORKDIR /home/plumeforge
ENV PATH=/opt/plumeforge/bin:$PATH HOME=/home/plumeforge
COPY --chown=plumeforge . src
RUN pip install --no-cache-dir -c src/constraints.txt ./src && rm -r src \
 && python -m plumeforge.pipelines.blender.install
ENV RAY_AUTH_MODE=token \
    RAY_USAGE_STATS_ENABLED=0 \
    MLFLOW_DISABLE_TELEMETRY=true \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility,graphics
# A Ray head posts one usage report even when opted out. With this URL it has nowhere to send it.
ENV RAY_USAGE_STATS_REPORT_URL=disabled
# A Ray head requests no cloud metadata if this file exists.
RUN echo 'provider: {type: local}' > ray_bootstrap_config.yaml
