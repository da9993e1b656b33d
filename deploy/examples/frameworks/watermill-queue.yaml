# For Watermill's queue table for the topic jobs, as in watermill-queue.sql.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: watermill-queue
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-app, key: uri}
  outbox:
    table: watermill_jobs
    orderColumn: offset
    existingRows: Skip
  record:
    topic: jobs
    id: $(uuid)
    key: ""
    headers: {_watermill_message_uuid: $(uuid)}
    headersColumn: metadata
    timestampColumn: created_at
  kafka:
    bootstrapServers:
      value: kafka:9092
