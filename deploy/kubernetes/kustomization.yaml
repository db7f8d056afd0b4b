# docs/kubernetes.md says how to make the two secrets that this needs.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: farstack
resources:
  - namespace.yaml
  - collector.yaml
  - agent.yaml
images:
  - name: farstack-agent
    newName: registry.example.org/farstack-agent
    newTag: 0.2.0
  - name: farstack-collector
    newName: registry.example.org/farstack-collector
    newTag: 0.2.0
