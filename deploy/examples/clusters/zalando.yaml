# The database of ../zalando.yaml, for a Spilo image with Patroni 4.1 or later.
apiVersion: acid.zalan.do/v1
kind: postgresql
metadata:
  name: acid-shop
  namespace: shop
spec:
  teamId: acid
  numberOfInstances: 2
  volume: {size: 20Gi}
  users:
    app: []
    relay: [replication]
  databases: {app: app}
  # The usual rotation makes a new role each time, which may not end the stale connections of the last.
  usersWithInPlaceSecretRotation: [relay]
  postgresql:
    version: "18"
    parameters:
      wal_level: logical
      max_slot_wal_keep_size: 8GB
      hot_standby_feedback: "on"
      sync_replication_slots: "on"
