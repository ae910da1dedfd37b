# The first two classes are named after their file systems.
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
# ext4 cannot, since growing it while mounted takes CAP_SYS_RESOURCE.
allowVolumeExpansion: true
volumeBindingMode: WaitForFirstConsumer
---
# A folder that all nodes have, for ReadWriteMany. Its size is not enforced.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: shared
provisioner: lab.howdah.dev/loop
volumeBindingMode: WaitForFirstConsumer
