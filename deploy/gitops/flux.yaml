# The operator, and an application whose directory holds pipelines. Put in your own addresses.
apiVersion: source.toolkit.fluxcd.io/v1
kind: GitRepository
metadata:
  name: outbox-operator
  namespace: flux-system
spec:
  interval: 1h
  url: https://git.example.com/platform/outbox-operator.git
  ref: {branch: main}
---
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: outbox-operator
  namespace: flux-system
spec:
  interval: 1h
  releaseName: outbox-operator
  targetNamespace: outbox-system
  install: {createNamespace: true}
  chart:
    spec:
      chart: charts/outbox-operator
      sourceRef: {kind: GitRepository, name: outbox-operator}
  values:
    image: {repository: registry.example.com/outbox-operator}
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: shop
  namespace: flux-system
spec:
  interval: 10m
  # The first attempt may come before the operator's CRDs.
  retryInterval: 30s
  sourceRef: {kind: GitRepository, name: flux-system}
  path: shop
  prune: true
  # Ready only once every pipeline streams.
  wait: true
  timeout: 5m
