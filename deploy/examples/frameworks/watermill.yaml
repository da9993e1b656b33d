# For Watermill's table for the topic orders, as in watermill.sql.
# A constant key keeps the whole topic in order, on one partition.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: watermill
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-app, key: uri}
  outbox:
    table: watermill_orders
    orderColumn: offset
    existingRows: Skip
  record:
    topic: orders
    id: $(uuid)
    key: orders
    headers: {_watermill_message_uuid: $(uuid)}
    headersColumn: metadata
    timestampColumn: created_at
  kafka:
    bootstrapServers:
      value: kafka:9092
