{{- $values := .Values.monitoring.dashboard }}
{{- if $values.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "outbox-operator.name" . }}-dashboard
  namespace: {{ $values.namespace | default .Release.Namespace | quote }}
  labels:
    {{- include "outbox-operator.labelsWith" (list . $values.labels) | nindent 4 }}
  {{- with $values.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  outbox-operator.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
