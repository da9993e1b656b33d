# The database of ../cloudnativepg.yaml, for CloudNativePG 1.27 or later and PostgreSQL 17 or later.
apiVersion: postgresql.cnpg.io/v1
kind: Cluster
metadata:
  name: shop
  namespace: shop
spec:
  instances: 3
  storage: {size: 20Gi}
  postgresql:
    parameters:
      max_slot_wal_keep_size: 8GB
      hot_standby_feedback: "on"
      sync_replication_slots: "on"
  replicationSlots:
    highAvailability: {synchronizeLogicalDecoding: true}
  managed:
    roles:
      - {name: app, login: true, replication: true}
    services:
      additional:
        # Headless, so that its name leads to every standby. The operator adds that name to the certificate.
        - selectorType: ro
          serviceTemplate:
            metadata: {name: shop-standbys}
            spec: {clusterIP: None}
