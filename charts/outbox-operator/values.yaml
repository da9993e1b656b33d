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
