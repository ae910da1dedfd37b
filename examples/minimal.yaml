apiVersion: howdah.dev/v1
kind: PostgresCluster
metadata: {name: shop}
spec:
  storage: {size: 10Gi}
