# Every field of a cluster but those in backups/cluster.yaml. docs/reference/api.md describes them.
apiVersion: howdah.dev/v1
kind: PostgresCluster
metadata:
  name: orders
spec:
  instances: 3
  # image: docker.io/library/postgres:18.7   # default: the operator's
  imageUpdates: Follow         # default: Pinned
  agentUpdates: Follow         # or Pinned
  maintenanceWindow: {cron: "0 3 * * 6", timeZone: Europe/Berlin, duration: 2h}
  hibernate: false
  durability: Strict
  placement:
    nodes: Required
    zones: Preferred
  failover:
    after: 5s
    maxReplay: 1s
    maxLagBytes: 16Mi          # used with durability: Async
    replaceAfter: 30m          # or never
  storage:
    size: 1Gi
    # className: fast          # default: the default StorageClass
    allowShrink: false
    growTo: 2Gi
    wal: {size: 512Mi}         # default: WAL is kept with the data
  resources:
    requests: {cpu: 100m, memory: 256Mi}
    limits: {memory: 512Mi}
  postgres:
    version: 18
    parameters:
      max_connections: 50
      jit: off
      work_mem: 8MB
      log_min_duration_statement: 500ms
    hba:
      - hostssl app app 10.0.0.0/8 scram-sha-256
    allowCollationChange: false
    initdb:
      locale: C.UTF-8
      encoding: UTF8
      lcCollate: C
      lcCtype: C.UTF-8
      # localeProvider: icu    # with icuLocale: de-DE; or builtin, with builtinLocale: C.UTF-8
  roles:
    - {name: analysts, login: false, memberOf: [pg_monitor]}
    - name: reporting          # its Secret is orders-reporting
      memberOf: [analysts]
      connectionLimit: 10
      parameters: {statement_timeout: 5min}
      passwordRevision: 1      # or passwordSecret: a Secret of yours
    - {name: debezium, replication: true, secretName: cdc-login, database: app}
  databases:
    - name: app
      owner: app
      readers: [reporting, debezium]
      extensions: [{name: pg_trgm}]
      initSQL: [{configMapKeyRef: {name: orders-seed, key: seed.sql}}]
      publications: [{name: changes, tables: [orders]}]
      slots: [{name: debezium, plugin: pgoutput}]
  tls:
    extraHosts: [orders.example.com]
    lifetime: 90d
    caLifetime: 10y
    # serverSecret: orders-cert
  services:
    rw: {type: NodePort, annotations: {example.com/team: checkout}}
    ro: {name: orders-replicas, maxLag: 1m}
  networkPolicy:
    clients: [{podSelector: {matchLabels: {app: orders}}}]
    scrapers: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
  pooler:
    instances: 1
    mode: transaction
    parameters: {default_pool_size: 10}
  podTemplate:
    metadata:
      labels: {team: checkout}
    spec:
      securityContext: {runAsUser: 10001}
      tolerations:
        - {key: dedicated, value: databases, effect: NoSchedule}
      containers:
        - name: postgres
          env:
            - {name: TZ, value: UTC}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: orders-seed
data:
  seed.sql: |
    CREATE TABLE orders (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, placed timestamptz NOT NULL DEFAULT now());
