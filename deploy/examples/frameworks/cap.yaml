# For the table of published messages of .NET's CAP, as in cap.sql.
# Added has no zone, and is read as UTC. Drop timestampColumn if the application writes local time.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: cap
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-app, key: uri}
  outbox:
    table: cap.published
    timeColumn: Added
    orderColumn: Id
    existingRows: Skip
  record:
    topic: $(Name)
    id: $(Id)
    key: ""
    valueColumn: Content
    timestampColumn: Added
  kafka:
    bootstrapServers:
      value: kafka:9092
