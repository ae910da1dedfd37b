apiVersion: howdah.dev/v1
kind: PostgresRestore
metadata: {name: undo-the-migration}
spec:
  cluster: shop
  target: {backup: before-migration}
  inPlace:
    incarnation: f51c0e7a9b3d2c44   # kubectl get pgc shop -o jsonpath='{.status.incarnation}'
    keepOldVolumes: 24h
