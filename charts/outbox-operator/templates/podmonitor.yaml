{{- $values := .Values.monitoring.podMonitor }}
{{- if $values.enabled }}
{{- $name := include "outbox-operator.name" . }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "outbox-operator.labelsWith" (list . $values.labels) | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "outbox-operator.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: {{ $values.interval }}}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}-relays
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "outbox-operator.labelsWith" (list . $values.labels) | nindent 4 }}
spec:
  namespaceSelector:
    {{- with .Values.watchNamespaces }}
    matchNames: {{ toJson . }}
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchLabels:
      app.kubernetes.io/name: outbox-relay
      app.kubernetes.io/managed-by: outbox-operator
  podMetricsEndpoints:
    - {port: http, path: /metrics, interval: {{ $values.interval }}}
{{- end }}
