# kubectl apply -k deploy/monitoring
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: howdah-system
resources: [pod-monitor.yaml, alerts.yaml]
configMapGenerator:
  - name: howdah-dashboard
    files: [howdah.json=dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
