# For the table of tomorrow-one's transactional-outbox, as in tomorrow-one.sql.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: tomorrow-one
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-app, key: uri}
  outbox:
    table: outbox_kafka
    timeColumn: created
    orderColumn: id
    existingRows: Skip
  record:
    topic: $(topic)
    key: $(key)
    valueColumn: value
    timestampColumn: created
  kafka:
    bootstrapServers:
      value: kafka:9092
