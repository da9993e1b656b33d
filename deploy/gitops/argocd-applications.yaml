# The operator, and an application whose directory holds pipelines. Put in your own addresses.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: outbox-operator
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/platform/outbox-operator.git
    targetRevision: main
    path: charts/outbox-operator
    helm:
      valuesObject:
        image: {repository: registry.example.com/outbox-operator}
  destination: {server: https://kubernetes.default.svc, namespace: outbox-system}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true, ServerSideApply=true]
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: shop
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example.com/shop/deploy.git
    targetRevision: main
    path: production
  destination: {server: https://kubernetes.default.svc, namespace: shop}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    # The first sync may come before the operator's CRDs.
    retry: {limit: 5}
