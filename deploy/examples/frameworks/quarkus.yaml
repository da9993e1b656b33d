# For the table of Debezium's Quarkus extension, as in quarkus.sql.
# The extension deletes each row at once by default, so leave delivery.onGap at Halt.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: quarkus
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-app, key: uri}
  outbox:
    table: outboxevent
    timeColumn: timestamp
    existingRows: Skip
  record:
    topic: outbox.event.$(aggregatetype)
    key: $(aggregateid)
    headers: {eventType: $(type), tracingspancontext: $(tracingspancontext)}
    timestampColumn: timestamp
  kafka:
    bootstrapServers:
      value: kafka:9092
