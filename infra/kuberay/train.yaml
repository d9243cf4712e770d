# Starts a RayJob every week, on a cluster of its own that ends with it.
apiVersion: ray.io/v1
kind: RayCronJob
metadata:
  name: taxastream-train
spec:
  schedule: "0 2 * * 0"
  jobTemplate:
    spec:
      # Ray sets RAY_ADDRESS for a job, so the command joins this cluster.
      entrypoint: taxastream retrain --data /labelled --minutes 60
      # Also counts the wait for a GPU node and for the image.
      activeDeadlineSeconds: 10800
      # A second try resumes from the checkpoint in the workspace.
      backoffLimit: 1
      shutdownAfterJobFinishes: true
      rayClusterSpec:
        rayVersion: "2.61.0"
        authOptions:
          mode: token
        headGroupSpec:
          rayStartParams:
            # The command itself runs here. The members train on the worker.
            num-cpus: "0"
          template:
            spec:
              securityContext: &user
                runAsNonRoot: true
                fsGroup: 1000
                fsGroupChangePolicy: OnRootMismatch
                seccompProfile: {type: RuntimeDefault}
              volumes: &volumes
                - {name: workspace, persistentVolumeClaim: {claimName: taxastream-workspace}}
                - {name: labelled, persistentVolumeClaim: {claimName: taxastream-labelled, readOnly: true}}
                - {name: settings, configMap: {name: taxastream}}
                - {name: kafka-ca, configMap: {name: taxastream-kafka-ca}}
              containers:
                - name: ray
                  image: &image registry.example.org/taxastream:0.1.0
                  securityContext: &unprivileged
                    allowPrivilegeEscalation: false
                    capabilities: {drop: [ALL]}
                  envFrom: &secrets
                    - secretRef: {name: taxastream}
                  volumeMounts: &mounts
                    - {name: workspace, mountPath: /workspace}
                    - {name: labelled, mountPath: /labelled, readOnly: true}
                    - {name: settings, mountPath: /workspace/taxastream.toml, subPath: taxastream.toml}
                    - {name: kafka-ca, mountPath: /etc/kafka-ca}
                  resources:
                    limits: {cpu: "4", memory: 16Gi}
        workerGroupSpecs:
          - groupName: gpu
            replicas: 1
            minReplicas: 1
            maxReplicas: 1
            rayStartParams: {}
            template:
              spec:
                securityContext: *user
                volumes: *volumes
                tolerations:
                  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
                containers:
                  - name: ray
                    image: *image
                    securityContext: *unprivileged
                    envFrom: *secrets
                    volumeMounts: *mounts
                    resources:
                      limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
