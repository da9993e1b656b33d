# For Eventuate's message table with JSON columns and generated ids, as in eventuate-json.sql.
# No column holds a key, so records have no order among themselves.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: eventuate-json
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-app, key: uri}
  outbox:
    table: eventuate.message
    orderColumn: dbid
    existingRows: Skip
  record:
    topic: $(destination)
    id: $(dbid)
    key: ""
    timestampColumn: creation_time
  kafka:
    bootstrapServers:
      value: kafka:9092
