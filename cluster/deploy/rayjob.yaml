# One run on a cluster of its own, which is removed afterwards. See raycluster.yaml for what it needs.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: plumeforge-lookouts
spec:
  entrypoint: plumeforge run lookouts --out /shared/runs/lookouts data.root=/shared/data
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions:
      mode: token
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0", disable-usage-stats: "true"}
      template:
        spec:
          securityContext: &security {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: plumeforge-shared}
          containers:
            - &container
              name: ray
              image: REGISTRY/plumeforge
              workingDir: /shared
              env:
                - {name: PLUMEFORGE_HOME, value: /shared}  # A job's relative --out outlives its pod.
              volumeMounts:
                - {name: shared, mountPath: /shared}
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: *security
            volumes: *volumes
            containers:
              - <<: *container
                resources:
                  limits: {cpu: "16", memory: 32Gi}
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            securityContext: *security
            volumes: *volumes
            containers:
              - <<: *container
                resources:
                  limits: {cpu: "16", memory: 64Gi, nvidia.com/gpu: "1"}
