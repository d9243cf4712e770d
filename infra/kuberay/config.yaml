# What the service and the training job share. docs/containers.md creates the Secret and the broker's CA.
apiVersion: v1
kind: ConfigMap
metadata:
  name: taxastream
data:
  taxastream.toml: |
    storage = "s3://my-bucket/taxastream"

    [kafka]
    security = "SASL_SSL"
    sasl_mechanism = "SCRAM-SHA-512"
    ca_file = "/etc/kafka-ca/ca.crt"

    [serving]
    replicas = 2
    # As many as either worker group of the RayService holds at its largest.
    max_replicas = 8
    # Ray's autoscaler adds nodes only for what is reserved.
    cpus_per_replica = 2
    # Moves the replicas to the worker group "gpu", which starts empty.
    # gpus_per_replica = 0.25
    monitor = "0.0.0.0:9464"
---
# Every node of a training run reads the prepared images and the checkpoints from here.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: taxastream-workspace
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
---
# The training images, one directory per class.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: taxastream-labelled
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 100Gi
