# The image of the operator, and of every relay that it starts.
image:
  repository: outbox-operator
  # Empty: the chart's appVersion.
  tag: ""
  # Such as sha256:0123... It takes the place of the tag.
  digest: ""
  pullPolicy: IfNotPresent

# Such as [{name: registry}]. Relays name the same Secrets, so each pipeline's namespace needs them too.
imagePullSecrets: []

# One replica leads and the others stand by. Relays keep streaming while none runs.
replicas: 2

# The namespaces whose pipelines are served. Empty: all.
# With a list, the operator gets a Role in each of them and no right across the cluster.
watchNamespaces: []

crds:
  # Turn off where the CRDs are installed by other means, or by another release.
  enabled: true
  # Keeps the CRDs on uninstall. Deleting a CRD deletes every pipeline.
  keep: true

rbac:
  # The operator's own roles and their bindings.
  create: true
  # Adds pipelines and tasks to the built-in roles view, edit and admin.
  aggregate: true

serviceAccount:
  create: true
  # Empty: the name of the Deployment.
  name: ""
  annotations: {}

# The first two need the CRDs of the Prometheus Operator.
monitoring:
  # Scrapes the operator, and the relays of every watched namespace.
  podMonitor:
    enabled: false
    # What your Prometheus selects by, such as {release: kube-prometheus-stack}.
    labels: {}
    # A minute at most, or the alerts that wait for two would rest on one sample.
    interval: 30s
  # The alerts of docs/alerts.md. They cover every pipeline that Prometheus sees, so one release is enough.
  prometheusRule:
    enabled: false
    labels: {}
    # Where your people read this project's docs/ directory. Empty: the repository that released the chart.
    # In a chart from a checkout, runbook_url is then a path, which `kubectl outbox docs PATH` prints.
    docsUrl: ""
    # Added to every alert, such as {team: data}.
    alertLabels: {}
    # The names of alerts to leave out.
    disabled: []
    # Merged into the rule of that name, such as {OutboxSlotInactive: {for: 5m, labels: {severity: warning}}}.
    overrides: {}
  # A ConfigMap that holds the dashboard, for Grafana's sidecar to find.
  dashboard:
    enabled: false
    # Empty: the release's.
    namespace: ""
    labels: {grafana_dashboard: "1"}
    annotations: {}

# Takes the place of the name that is derived from the release's.
fullnameOverride: ""

# The rest applies to the operator's Pods.

resources:
  requests:
    cpu: 20m
    memory: 64Mi
  limits:
    memory: 256Mi

# These two meet the restricted Pod Security Standard.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# More environment variables, as in a container's env.
env: []
podLabels: {}
podAnnotations: {}
priorityClassName: ""
nodeSelector: {}
tolerations: []
affinity: {}
# Empty: replicas prefer different nodes.
topologySpreadConstraints: []
