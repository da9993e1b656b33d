# All that the relays of one namespace need. Change the selectors and ports to those of your servers.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: outbox-relay
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: outbox-relay}
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: outbox-system}
          podSelector:
            matchLabels: {app.kubernetes.io/name: outbox-operator}
        # Prometheus, for /metrics.
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
          podSelector:
            matchLabels: {app.kubernetes.io/name: prometheus}
      ports: [{port: http}]
  egress:
    # PostgreSQL, standbys included. It must also let in the operator.
    - to:
        - podSelector:
            matchLabels: {cnpg.io/cluster: shop}
      ports: [{port: 5432}]
    # Every broker, not only those of bootstrapServers. Add the schema registry, if there is one.
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kafka}
      ports: [{port: 9092}]
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kube-system}
      ports: [{port: 53, protocol: UDP}, {port: 53, protocol: TCP}]
