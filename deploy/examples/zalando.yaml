# For the Zalando postgresql in clusters/zalando.yaml, in the namespace shop. Its Secrets name no host or
# database, so the URI is text. The operator connects from another namespace, so each host names its own.
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: orders
spec:
  postgres:
    uri:
      value: postgresql://acid-shop.shop:5432/app?sslmode=require
    username:
      secretKeyRef: {name: relay.acid-shop.credentials.postgresql.acid.zalan.do, key: username}
    password:
      secretKeyRef: {name: relay.acid-shop.credentials.postgresql.acid.zalan.do, key: password}
    owner:
      username:
        secretKeyRef: {name: app.acid-shop.credentials.postgresql.acid.zalan.do, key: username}
      password:
        secretKeyRef: {name: app.acid-shop.credentials.postgresql.acid.zalan.do, key: password}
    standbys:
      hosts: [acid-shop-repl.shop]
  outbox:
    table: outbox_events
    create: true
  kafka:
    bootstrapServers:
      value: kafka:9092
