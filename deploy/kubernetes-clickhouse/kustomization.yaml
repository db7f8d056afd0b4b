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
# The images are named only in ../kubernetes/kustomization.yaml.
replacements:
  - source:
      kind: StatefulSet
      name: farstack-collector
      fieldPath: spec.template.spec.containers.[name=collector].image
    targets:
      - select:
          kind: Deployment
          name: farstack-web
        fieldPaths:
          - spec.template.spec.containers.[name=web].image
