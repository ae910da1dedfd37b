# Scrapes the instances of every cluster. The alerts and the dashboard need the labels that it sets.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: howdah
spec:
  namespaceSelector: {any: true}
  selector:
    matchLabels:
      app.kubernetes.io/managed-by: howdah
      app.kubernetes.io/component: database
  podMetricsEndpoints:
    - port: metrics
      interval: 30s
      scrapeTimeout: 10s
      relabelings:
        - {targetLabel: job, replacement: howdah}
        - {targetLabel: namespace, sourceLabels: [__meta_kubernetes_namespace]}
        - {targetLabel: pod, sourceLabels: [__meta_kubernetes_pod_name]}
        # Many setups keep the label `cluster` for the Kubernetes cluster.
        - {targetLabel: pg_cluster, sourceLabels: [__meta_kubernetes_pod_label_howdah_dev_cluster]}
        # Unlike its address, this outlasts a pod.
        - targetLabel: instance
          sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_label_howdah_dev_instance]
          separator: /
