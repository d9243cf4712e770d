apiVersion: ray.io/v1
kind: RayService
metadata:
  name: taxastream
spec:
  # The head has no HTTP proxy for KubeRay to check.
  excludeHeadPodFromServeSvc: true
  serveConfigV2: |
    # Images come from Kafka, so nothing needs to accept requests.
    proxy_location: Disabled
    applications:
      - name: taxastream
        import_path: taxastream_services.classifier.app:from_arguments
        route_prefix: null
        args:
          workspace: /workspace
          kafka: "kafka.example.org:9093"
        deployments:
          # On the head, the autoscaler never moves it, and Prometheus knows where its metrics are.
          - name: Intake
            ray_actor_options:
              num_cpus: 0
              resources: {"node:__internal_head__": 0.001}
  rayClusterConfig:
    rayVersion: "2.61.0"
    # KubeRay makes the token and gives it to every pod.
    authOptions:
      mode: token
    enableInTreeAutoscaling: true
    autoscalerOptions:
      # A new node has to pull the image, so keep an idle one for the next burst.
      idleTimeoutSeconds: 600
      securityContext: &unprivileged
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
    headGroupSpec:
      rayStartParams:
        # Keeps the ensemble's replicas off the head.
        num-cpus: "0"
      template:
        metadata:
          labels:
            app.kubernetes.io/component: taxastream-intake
        spec:
          securityContext: &user
            runAsNonRoot: true
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
            seccompProfile: {type: RuntimeDefault}
          volumes: &volumes
            - {name: workspace, persistentVolumeClaim: {claimName: taxastream-workspace}}
            - {name: settings, configMap: {name: taxastream}}
            - {name: kafka-ca, configMap: {name: taxastream-kafka-ca}}
          containers:
            - name: ray
              image: &image registry.example.org/taxastream:0.1.0
              securityContext: *unprivileged
              envFrom: &secrets
                - secretRef: {name: taxastream}
              volumeMounts: &mounts
                - {name: workspace, mountPath: /workspace}
                - {name: settings, mountPath: /workspace/taxastream.toml, subPath: taxastream.toml}
                - {name: kafka-ca, mountPath: /etc/kafka-ca}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                # Unused, but KubeRay builds its Service from a port of this name.
                - {name: serve, containerPort: 8000}
                - {name: monitor, containerPort: 9464}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: cpu
        replicas: 1
        # KubeRay calls the service ready only while a worker is.
        minReplicas: 1
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            volumes: *volumes
            containers:
              - name: ray
                image: *image
                securityContext: *unprivileged
                envFrom: *secrets
                volumeMounts: *mounts
                # KubeRay's own probe waits for an HTTP route, which this application never has.
                readinessProbe: &raylet
                  httpGet: {path: /api/local_raylet_healthz, port: 52365}
                  timeoutSeconds: 5
                resources:
                  limits: {cpu: "4", memory: 8Gi}
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 2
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
                readinessProbe: *raylet
                resources:
                  # Four replicas share the GPU, and each decodes on two cores.
                  limits: {cpu: "8", memory: 32Gi, nvidia.com/gpu: "1"}
---
# Headless, so that Prometheus scrapes the old and the new head apart during an upgrade.
apiVersion: v1
kind: Service
metadata:
  name: taxastream-monitor
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/component: taxastream-intake
  ports:
    - {name: monitor, port: 9464}
