# For the Crunchy PostgresCluster in clusters/crunchy.yaml, in the namespace shop, with its own Secrets
# and verify-full. Take uri, not pgbouncer-uri.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: orders
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-pguser-app, key: uri}
    tls:
      ca: [{secretName: shop-cluster-cert}]
    standbys:
      hosts: [shop-replicas.shop.svc]
  outbox:
    # The user does not own the database, so it may create a schema but no table in public.
    table: shop.outbox_events
    create: true
  kafka:
    bootstrapServers:
      value: kafka:9092
