# Kafka, the service and Prometheus on one machine. See docs/containers.md.
# compose.gpu.yaml adds the GPUs.
name: taxastream

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      # A broker tells its clients where to reach it, and that differs between the host and the containers.
      KAFKA_LISTENERS: HOST://:9092,INTERNAL://:19092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: HOST://127.0.0.1:9092,INTERNAL://kafka:19092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: HOST:PLAINTEXT,INTERNAL:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INTERNAL
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      # 33 MB: the largest image and its header.
      KAFKA_MESSAGE_MAX_BYTES: 34603008
      # Otherwise a sender that connects first would create the topic with Kafka's seven days of retention.
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports:
      - 127.0.0.1:9092:9092
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      # Kafka's own tools would start a JVM for every check.
      test: [CMD, bash, -c, "</dev/tcp/127.0.0.1/19092"]
      interval: 10s
      start_period: 1m

  serve:
    image: taxastream:0.1.0
    build:
      context: ..
      dockerfile: infra/Dockerfile
    # The image is built here. A registry's image of that name would be a third party's.
    pull_policy: build
    command: [serve, --kafka, "kafka:19092"]
    restart: unless-stopped
    depends_on:
      kafka:
        condition: service_healthy
    # Reaps the workers that Ray replaces.
    init: true
    # Ray's object store is shared memory, of which Docker gives 64 MB.
    shm_size: 1gb
    # On SIGTERM the service takes up to two minutes to store what it has read.
    stop_grace_period: 150s
    environment:
      TAXASTREAM_TOKEN: ${TAXASTREAM_TOKEN:?set it to a long random string}
    configs:
      - source: settings
        target: /workspace/taxastream.toml
    ports:
      - 127.0.0.1:8765:8765
      - 127.0.0.1:9464:9464
    volumes:
      - workspace:/workspace
    healthcheck:
      test: [CMD, wget, --quiet, --tries=1, --output-document=-, "http://127.0.0.1:9464/healthz"]
      interval: 30s
      timeout: 10s
      # A model is compiled on its first use with each processor model.
      start_period: 10m

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
    secrets:
      - taxastream-token
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus

configs:
  settings:
    # See docs/settings.md.
    content: |
      [serving]
      # The container's loopback cannot be published. On other addresses, both require the token.
      console = "0.0.0.0:8765"
      monitor = "0.0.0.0:9464"

secrets:
  taxastream-token:
    environment: TAXASTREAM_TOKEN

volumes:
  kafka:
  prometheus:
  workspace:
