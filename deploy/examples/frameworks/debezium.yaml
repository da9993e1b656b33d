# For Debezium's default outbox table, as in debezium.sql.
# To keep the very bytes that a connector sends, use record.debezium instead.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: debezium
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-app, key: uri}
  outbox:
    table: outbox
    existingRows: Skip
  record:
    topic: outbox.event.$(aggregatetype)
    key: $(aggregateid)
    headers: {eventType: $(type)}
  kafka:
    bootstrapServers:
      value: kafka:9092
