{{- if .Values.rbac.create }}
{{- $name := include "outbox-operator.name" . }}
{{- $kind := empty .Values.watchNamespaces | ternary "ClusterRole" "Role" }}
{{- range $namespace := .Values.watchNamespaces | default (list "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  name: {{ $name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "outbox-operator.labels" $ | nindent 4 }}
rules:
  - apiGroups: [outbox-operator.io]
    resources: [outboxpipelines]
    verbs: [get, list, watch, patch]
  - apiGroups: [outbox-operator.io]
    resources: [outboxtasks]
    verbs: [list, watch]
  - apiGroups: [outbox-operator.io]
    resources: [outboxpipelines/status, outboxtasks/status]
    verbs: [patch]
  # To set blockOwnerDeletion on what a pipeline owns.
  - apiGroups: [outbox-operator.io]
    resources: [outboxpipelines/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch]
  - apiGroups: [""]
    resources: [pods]
    verbs: [list]
  # To see what one permits of its identity. Only an account's own namespace can grant a token of it.
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [get]
  # OwnerReferencesPermissionEnforcement asks for delete when a restored child gets its new owner.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}
  {{- with $namespace }}
  namespace: {{ quote . }}
  {{- end }}
  labels:
    {{- include "outbox-operator.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name }}
subjects:
  {{- include "outbox-operator.subjects" $ | nindent 2 }}
{{- end }}
{{- end }}
