# A Strimzi Kafka named events, and a KafkaUser named shop with scram-sha-512 and Write on the topic
# prefix "events.". The user's Secret holds no username. Both Secrets must be in the pipeline's namespace.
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
      # With no key, the old authority stays trusted while Strimzi replaces it.
      ca: [{secretName: events-cluster-ca-cert}]
    sasl:
      mechanism: SCRAM-SHA-512
      username: {value: shop}
      password:
        secretKeyRef: {name: shop, key: password}
