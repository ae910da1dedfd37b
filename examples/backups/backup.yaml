apiVersion: howdah.dev/v1
kind: PostgresBackup
metadata: {name: before-migration}
spec: {cluster: shop, type: Full}
