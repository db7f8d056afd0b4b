# Several collectors that forward to your ClickHouse. docs/kubernetes.md says how to make the secrets.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: farstack
resources:
  - ../kubernetes
  - web.yaml
patches:
  - path: collector.yaml
configMapGenerator:
  - name: farstack-clickhouse
    literals:
      - url=https://clickhouse.example.org:8443
images:
  - name: farstack-collector
    newName: registry.example.org/farstack-collector
    newTag: 0.1.0
