# For a stream table of Zalando's Postgres operator, as in zalando-streams.sql.
# No column holds a key, so records have no order among themselves.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: zalando-streams
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-app, key: uri}
  outbox:
    table: order_outbox
    orderColumn: id
    existingRows: Skip
  record:
    topic: orders
    key: ""
  kafka:
    bootstrapServers:
      value: kafka:9092
