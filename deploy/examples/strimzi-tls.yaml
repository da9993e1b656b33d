# A Strimzi Kafka named events, and a KafkaUser named shop with tls authentication and Write on the
# topic prefix "events.". Both Secrets must be in the pipeline's namespace.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: orders
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-app, key: uri}
  outbox:
    table: outbox_events
    create: true
  kafka:
    bootstrapServers:
      value: events-kafka-bootstrap:9093
    tls:
      # Not the user's ca.crt, which is the authority for clients.
      ca: [{secretName: events-cluster-ca-cert}]
      clientCertificate: {secretName: shop, certKey: user.crt, keyKey: user.key}
