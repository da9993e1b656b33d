# For the outbox table of Node's pg-transactional-outbox, as in pg-transactional-outbox.sql.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: pg-transactional-outbox
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-app, key: uri}
  outbox:
    table: outbox
    existingRows: Skip
  record:
    topic: events.$(aggregate_type)
    headers: {eventType: $(message_type)}
    headersColumn: metadata
    timestampColumn: created_at
  kafka:
    bootstrapServers:
      value: kafka:9092
