# For Eventuate's message table, as in eventuate.sql.
# No column holds a key, so records have no order among themselves.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: eventuate
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-app, key: uri}
  outbox:
    table: eventuate.message
    timeColumn: creation_time
    existingRows: Skip
  record:
    topic: $(destination)
    key: ""
    timestampColumn: creation_time
  kafka:
    bootstrapServers:
      value: kafka:9092
