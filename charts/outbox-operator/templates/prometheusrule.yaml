{{- $values := .Values.monitoring.prometheusRule }}
{{- if $values.enabled }}
{{- $disabled := $values.disabled | default list }}
{{- $overrides := $values.overrides | default dict }}
{{- $docsUrl := $values.docsUrl }}
{{- /* A release adds its repository to Chart.yaml, so that the links lead to the pages of its own tag. */}}
{{- with .Chart.Sources }}
  {{- $docsUrl = $docsUrl | default (printf "%s/blob/v%s/docs" (first .) $.Chart.AppVersion) }}
{{- end }}
{{- $known := list }}
{{- $groups := list }}
{{- range $group := (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
  {{- $rules := list }}
  {{- range $rule := $group.rules }}
    {{- $known = append $known $rule.alert }}
    {{- with $docsUrl }}
      {{- $page := trimPrefix "docs" $rule.annotations.runbook_url }}
      {{- $_ := set $rule.annotations "runbook_url" (print (trimSuffix "/" .) $page) }}
    {{- end }}
    {{- $_ := mergeOverwrite $rule.labels ($values.alertLabels | default dict) }}
    {{- $_ := mergeOverwrite $rule (get $overrides $rule.alert | default dict) }}
    {{- if not (has $rule.alert $disabled) }}
      {{- $rules = append $rules $rule }}
    {{- end }}
  {{- end }}
  {{- if $rules }}
    {{- $groups = append $groups (set $group "rules" $rules) }}
  {{- end }}
{{- end }}
{{- range concat $disabled (keys $overrides) }}
  {{- if not (has . $known) }}
    {{- fail (printf "monitoring.prometheusRule names the alert %q. Use one of: %s" . (join ", " $known)) }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "outbox-operator.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "outbox-operator.labelsWith" (list . $values.labels) | nindent 4 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
