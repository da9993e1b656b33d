# Adds the health check to argocd-cm. List this directory under `components` in the Kustomize
# overlay that installs Argo CD.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: argocd-cm
    behavior: merge
    options:
      disableNameSuffixHash: true
    files:
      - resource.customizations.health.outbox-operator.io_OutboxPipeline=health.lua
      - resource.customizations.health.outbox-operator.io_OutboxTask=health.lua
