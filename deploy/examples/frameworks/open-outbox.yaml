# For Open Outbox's event table, less those of its lease, as in open-outbox.sql.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: open-outbox
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-app, key: uri}
  outbox:
    table: openoutbox_events
    existingRows: Skip
  record:
    topic: $(event_type)
    id: $(event_id)
    key: $(partition_key)
  kafka:
    bootstrapServers:
      value: kafka:9092
