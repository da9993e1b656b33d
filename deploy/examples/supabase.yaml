# A Supabase project. The URI is that of the direct connection, and ca.crt is the project's certificate.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: orders
spec:
  postgres:
    uri:
      secretKeyRef: {name: shop-supabase, key: uri}
    tls:
      ca: [{secretName: shop-supabase}]
  outbox:
    # In a schema that the Data API does not expose.
    table: outbox.events
    create: true
  kafka:
    bootstrapServers:
      value: kafka:9092
