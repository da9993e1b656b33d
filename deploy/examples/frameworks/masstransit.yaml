# For MassTransit's OutboxMessage table, as in masstransit.sql.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: masstransit
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-app, key: uri}
  outbox:
    table: OutboxMessage
    timeColumn: SentTime
    orderColumn: SequenceNumber
    existingRows: Skip
  record:
    topic: messages
    id: $(MessageId)
    key: $(CorrelationId)
    valueColumn: Body
    headers: {MessageType: $(MessageType), Content-Type: $(ContentType), ConversationId: $(ConversationId)}
    headersColumn: Headers
    timestampColumn: SentTime
  kafka:
    bootstrapServers:
      value: kafka:9092
