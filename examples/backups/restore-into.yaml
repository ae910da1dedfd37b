apiVersion: howdah.dev/v1
kind: PostgresRestore
metadata: {name: undo-the-drop}
spec:
  cluster: shop
  target: {time: "2026-12-24 17:59:00+01"}   # or lsn, xid, restorePoint, backup; also inclusive
  into: shop-copy
  overrides:
    storage: {size: 20Gi}
  # incarnation: f51c0e7a9b3d2c44            # by default, the one that was live at the target
  # fromBackup: before-migration             # by default, the newest before the target
