# Each class is named after its file system.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: ext4
  annotations:
    storageclass.kubernetes.io/is-default-class: "true"
provisioner: lab.howdah.dev/loop
volumeBindingMode: WaitForFirstConsumer
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: xfs
provisioner: lab.howdah.dev/loop
volumeBindingMode: WaitForFirstConsumer
