# A CloudNativePG Cluster named shop, with its own Secrets and verify-full. Of shop-ca only ca.crt is
# mounted, never ca.key. The role needs REPLICATION, which the Cluster can give:
#
#   managed:
#     roles: [{name: app, login: true, replication: true}]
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
  outbox:
    table: outbox_events
    create: true
  kafka:
    bootstrapServers:
      value: kafka:9092
