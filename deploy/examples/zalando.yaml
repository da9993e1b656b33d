# A Zalando postgresql named acid-shop. Its Secrets name no host or database, so the URI is text.
# Password rotation changes the username too, so the tables belong to an owner that keeps its name.
#
#   users: {app: [], relay: [replication]}
#   databases: {app: app}
apiVersion: outbox-operator.io/v1
kind: OutboxPipeline
metadata:
  name: orders
spec:
  postgres:
    uri:
      value: postgresql://acid-shop:5432/app?sslmode=require
    username:
      secretKeyRef: {name: relay.acid-shop.credentials.postgresql.acid.zalan.do, key: username}
    password:
      secretKeyRef: {name: relay.acid-shop.credentials.postgresql.acid.zalan.do, key: password}
    owner:
      username:
        secretKeyRef: {name: app.acid-shop.credentials.postgresql.acid.zalan.do, key: username}
      password:
        secretKeyRef: {name: app.acid-shop.credentials.postgresql.acid.zalan.do, key: password}
  outbox:
    table: outbox_events
    create: true
  kafka:
    bootstrapServers:
      value: kafka:9092
