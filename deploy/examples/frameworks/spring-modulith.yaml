# For Spring Modulith's event publication registry, as in spring-modulith.sql.
# It has a row for each listener of an event, and the key tells them apart.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: spring-modulith
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-app, key: uri}
  outbox:
    table: event_publication
    timeColumn: publication_date
    existingRows: Skip
  record:
    topic: application-events
    key: $(listener_id)
    valueColumn: serialized_event
    timestampColumn: publication_date
  kafka:
    bootstrapServers:
      value: kafka:9092
