{{- if gt (int .Values.replicas) 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "outbox-operator.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "outbox-operator.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "outbox-operator.selector" . | nindent 6 }}
{{- end }}
