{{- define "outbox-operator.name" -}}
{{- $derived := contains "outbox-operator" .Release.Name | ternary .Release.Name (printf "%s-outbox-operator" .Release.Name) -}}
{{- .Values.fullnameOverride | default $derived | trunc 63 | trimSuffix "-" -}}
{{- end -}}

{{- define "outbox-operator.serviceAccount" -}}
{{- .Values.serviceAccount.name | default (include "outbox-operator.name" .) -}}
{{- end -}}

{{- define "outbox-operator.image" -}}
{{- if .Values.image.digest -}}
{{ .Values.image.repository }}@{{ .Values.image.digest }}
{{- else -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}
{{- end -}}

{{- define "outbox-operator.selector" -}}
app.kubernetes.io/name: outbox-operator
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "outbox-operator.labels" -}}
{{ include "outbox-operator.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
{{- end -}}

{{- /* Takes the root context and a user's labels, which replace none of ours. */ -}}
{{- define "outbox-operator.labelsWith" -}}
{{- merge (include "outbox-operator.labels" (first .) | fromYaml) (last . | default dict) | toYaml -}}
{{- end -}}

{{- define "outbox-operator.subjects" -}}
- kind: ServiceAccount
  name: {{ include "outbox-operator.serviceAccount" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
{{- end -}}
