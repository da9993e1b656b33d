# The database of ../crunchy.yaml.
apiVersion: postgres-operator.crunchydata.com/v1
kind: PostgresCluster
metadata:
  name: shop
  namespace: shop
spec:
  postgresVersion: 18
  instances:
    - replicas: 2
      dataVolumeClaimSpec:
        accessModes: [ReadWriteOnce]
        resources: {requests: {storage: 20Gi}}
  users:
    - {name: app, databases: [app], options: REPLICATION}
  config:
    parameters:
      max_slot_wal_keep_size: 8GB
      hot_standby_feedback: "on"
      sync_replication_slots: "on"
  patroni:
    dynamicConfiguration:
      # A standby needs a slot of its own to copy the pipeline's.
      postgresql: {use_slots: true}
      # For a Patroni before 4.1, which would drop the pipeline's.
      ignore_slots: [{type: logical, database: app, plugin: pgoutput}]
