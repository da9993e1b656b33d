# The smallest pipeline. It creates the table outbox_events, and sends each row that is inserted
# there to the topic events.AGGREGATE_TYPE.
#
# The server needs wal_level=logical. The role needs REPLICATION and may create a schema and the table.
#
#   kubectl create secret generic shop-app --from-literal=uri=postgresql://outbox:PASSWORD@postgres.shop/app
#   kubectl apply -f pipeline.yaml
#   kubectl wait --for=condition=Ready outboxpipeline/orders
#
# Then let the application's role write events: GRANT INSERT ON outbox_events TO app;
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: orders
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-app, key: uri}
  outbox:
    table: outbox_events
    create: true
  kafka:
    bootstrapServers:
      value: kafka:9092
