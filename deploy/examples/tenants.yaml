# One pipeline and one slot for every schema named tenant_… that has a table named outbox.
# Each tenant's events go to topics of its own, which the relay makes.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: tenants
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-app, key: uri}
  outbox:
    tables: ["tenant_*.outbox"]
    existingRows: Publish
  record:
    topic: $(@schema).$(aggregate_type)
  kafka:
    bootstrapServers:
      value: kafka:9092
    createTopics: {}
