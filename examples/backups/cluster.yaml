# Every field that concerns backups. docs/reference/api.md describes them. Only backup.repository.url is required.
apiVersion: howdah.dev/v1
kind: PostgresCluster
metadata:
  name: shop
spec:
  storage: {size: 10Gi}
  serviceAccount:
    name: shop
    annotations: {example.com/identity: shop}
  backup:
    repository:
      url: s3://backups/shop   # or gs://, az://; or volumeClaim: NAME
      endpoint: https://s3.example.com
      region: eu-central-1
      pathStyle: true
      checksum: SHA256
      credentialsSecret: bucket
      caSecret: bucket-ca
      encryptionSecret: backup-key
      # kmsKey: alias/backups
    schedules:
      - {name: weekly, cron: "0 2 * * sun", timeZone: Europe/Berlin, type: Full}
      - {name: nightly, cron: "0 2 * * 1-6", timeZone: Europe/Berlin, type: Incremental, suspend: false}
    archiveDelay: 2s
    retention: 30d
    keep:
      daily: 45
      weekly: 12
      monthly: 12
      yearly: 7
      held: [before-migration]
    verify:
      cron: "0 5 * * 3"
      timeZone: Europe/Berlin
      className: scratch
      suspend: false
    serviceAccount:
      name: shop-backup
      annotations: {example.com/identity: shop-backup}
    podTemplate:
      spec:
        containers:
          - name: job
            resources: {requests: {cpu: "1"}}
  bootstrap:                   # or initdb: {}, or clone: {cluster: staging}
    restore:
      ifEmpty: Initialize      # so the same manifest serves the first day and a disaster
      # repository: {url: s3://backups/other}
      # target: {time: "2026-12-24 17:59:00+01"}
      # asOf: "2026-12-24 18:30:00+01"
      # incarnation: f51c0e7a9b3d2c44
      # fromBackup: ID
  onDelete: {volumes: Delete, backups: Retain}
