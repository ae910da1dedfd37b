# Every field of a cluster but those in backups/cluster.yaml. docs/cluster.md describes them.
apiVersion: howdah.dev/v1
kind: PostgresCluster
metadata:
  name: orders
spec:
  instances: 3
  # image: postgres:18.6       # default: the operator's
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
    maxLagBytes: 16Mi          # used with durability: Async
    replaceAfter: 30m          # or never
  storage:
    size: 1Gi
    # className: fast          # default: the default StorageClass
    allowShrink: false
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
