{{- if .Values.rbac.aggregate }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "outbox-operator.name" . }}-view
  labels:
    {{- include "outbox-operator.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-view: "true"
rules:
  - apiGroups: [outbox-operator.io]
    resources: [outboxpipelines, outboxpipelines/status, outboxtasks, outboxtasks/status]
    verbs: [get, list, watch]
  # kubectl outbox status reads it to tell whether a pipeline's status is current.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [{{ include "outbox-operator.name" . }}]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "outbox-operator.name" . }}-edit
  labels:
    {{- include "outbox-operator.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - apiGroups: [outbox-operator.io]
    resources: [outboxpipelines, outboxtasks]
    verbs: [get, list, watch, create, patch, update, delete, deletecollection]
{{- end }}
