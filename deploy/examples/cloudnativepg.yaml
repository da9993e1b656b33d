# For the CloudNativePG Cluster in clusters/cloudnativepg.yaml, in the namespace shop, with its own Secrets
# and verify-full. Of shop-ca only ca.crt is mounted, never ca.key.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: orders
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-app, key: uri}
    tls:
      ca: [{secretName: shop-ca}]
    standbys:
      hosts: [shop-standbys.shop]
  outbox:
    table: outbox_events
    create: true
  kafka:
    bootstrapServers:
      value: kafka:9092
