# Prometheus 2.42 or later. docs/alerts.md explains each alert.
#
# An alert keeps only the labels that name its pipeline. Otherwise a new reason or a new leader would make it
# another alert, and start `for` again. So a description looks the reason up.
# keep_firing_for spans the moment in which the operator changes leaders and no replica reports.
groups:
  - name: outbox-pipelines
    rules:
      - alert: OutboxPipelineHalted
        expr: |-
          max by (pipeline_namespace, pipeline) (outbox_pipeline_condition{type="Stalled", status="True"})
          unless on (pipeline_namespace, pipeline) outbox_pipeline_condition{type="Streaming", status="True"}
          unless on (pipeline_namespace, pipeline) outbox_pipeline_suspended == 1
        for: 2m
        keep_firing_for: 2m
        labels: {severity: critical, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: A pipeline has halted, and a person must act.
          description: >-
            {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }} delivers nothing.
            {{ with printf `outbox_pipeline_condition{type="Ready",pipeline_namespace=%q,pipeline=%q}`
            $labels.pipeline_namespace $labels.pipeline | query }}Its reason is {{ . | first | label "reason" }}.{{ end }}
          runbook_url: docs/alerts.md#outboxpipelinehalted
          runbook_command: kubectl outbox runbook OutboxPipelineHalted

      - alert: OutboxPipelineNotReady
        expr: |-
          max by (pipeline_namespace, pipeline) (outbox_pipeline_suspended) == 0
          unless on (pipeline_namespace, pipeline) outbox_pipeline_condition{type="Ready", status="True"}
        for: 15m
        keep_firing_for: 2m
        labels: {severity: warning, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: A pipeline has long not been ready.
          description: >-
            {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }} is not ready.
            {{ with printf `outbox_pipeline_condition{type="Ready",pipeline_namespace=%q,pipeline=%q}`
            $labels.pipeline_namespace $labels.pipeline | query }}Its reason is {{ . | first | label "reason" }}.{{ end }}
          runbook_url: docs/alerts.md#outboxpipelinenotready
          runbook_command: kubectl outbox runbook OutboxPipelineNotReady

      - alert: OutboxPipelineSuspended
        expr: max by (pipeline_namespace, pipeline) (outbox_pipeline_suspended) == 1
        for: 6h
        keep_firing_for: 2m
        labels: {severity: warning, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: A pipeline has been left suspended.
          description: >-
            {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }} is suspended or detached, so its events wait.
          runbook_url: docs/alerts.md#outboxpipelinesuspended
          runbook_command: kubectl outbox runbook OutboxPipelineSuspended

      - alert: OutboxDeadLetters
        expr: max by (pipeline_namespace, pipeline) (outbox_pipeline_dead_letters) > 0
        keep_firing_for: 2m
        labels: {severity: warning, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: Events are parked as dead letters.
          description: >-
            Dead letters of {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }}: {{ $value }}.
          runbook_url: docs/alerts.md#outboxdeadletters
          runbook_command: kubectl outbox runbook OutboxDeadLetters

      - alert: OutboxEventsDiffer
        expr: |-
          max by (pipeline_namespace, pipeline, reason) (
            outbox_pipeline_condition{type=~"Verified|TopicsIntact", status="False"}
          )
        for: 1m
        keep_firing_for: 2m
        labels: {severity: critical, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: Kafka does not hold what the outbox table says was sent.
          description: >-
            {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }} reports {{ $labels.reason }}.
          runbook_url: docs/alerts.md#outboxeventsdiffer
          runbook_command: kubectl outbox runbook OutboxEventsDiffer

      - alert: OutboxNotVerified
        expr: |-
          max by (pipeline_namespace, pipeline) (
            outbox_pipeline_condition{type="Verified", status="Unknown", reason!="EventsUnknowable"}
          )
          unless on (pipeline_namespace, pipeline) outbox_pipeline_suspended == 1
        for: 1h
        keep_firing_for: 2m
        labels: {severity: warning, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: The rounds of delivery.verifyEvery do not end.
          description: >-
            The events of {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }} are not being compared with Kafka.
          runbook_url: docs/alerts.md#outboxnotverified
          runbook_command: kubectl outbox runbook OutboxNotVerified

      - alert: OutboxSlotInactive
        expr: |-
          max by (pipeline_namespace, pipeline) (
            outbox_pipeline_slot_active == 0
            or outbox_pipeline_condition{type="WalHealthy", reason="NoSlot"}
            and on (pipeline_namespace, pipeline) present_over_time(outbox_pipeline_slot_active[6h])
          )
          unless on (pipeline_namespace, pipeline) outbox_pipeline_condition{type="Streaming", reason="Recovering"}
          unless on (pipeline_namespace, pipeline) outbox_pipeline_suspended == 1
        for: 2m
        keep_firing_for: 2m
        labels: {severity: critical, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: No relay reads a replication slot.
          description: >-
            Nothing reads the slot of {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }}.
            {{ with printf `outbox_pipeline_condition{type="Ready",pipeline_namespace=%q,pipeline=%q}`
            $labels.pipeline_namespace $labels.pipeline | query }}Its reason is {{ . | first | label "reason" }}.{{ end }}
          runbook_url: docs/alerts.md#outboxslotinactive
          runbook_command: kubectl outbox runbook OutboxSlotInactive

      - alert: OutboxSlotLagHigh
        expr: max by (pipeline_namespace, pipeline) (outbox_pipeline_slot_lag_bytes) > 10e9
        for: 5m
        keep_firing_for: 2m
        labels: {severity: critical, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: A replication slot is far behind.
          description: >-
            The slot of {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }} is {{ humanize $value }}B behind.
          runbook_url: docs/alerts.md#outboxslotlaghigh
          runbook_command: kubectl outbox runbook OutboxSlotLagHigh

      - alert: OutboxWalPinned
        expr: |-
          max by (pipeline_namespace, pipeline) (outbox_pipeline_wal_retained_bytes - outbox_pipeline_slot_lag_bytes) > 10e9
        for: 15m
        keep_firing_for: 2m
        labels: {severity: warning, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: A replication slot keeps much WAL that is already delivered.
          description: >-
            The slot of {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }} keeps {{ humanize $value }}B
            of delivered WAL.
          runbook_url: docs/alerts.md#outboxwalpinned
          runbook_command: kubectl outbox runbook OutboxWalPinned

      - alert: OutboxSlotAboutToBeLost
        expr: |-
          max by (pipeline_namespace, pipeline) (
            outbox_pipeline_wal_headroom_bytes < outbox_pipeline_wal_retained_bytes / 4
            or (
              outbox_pipeline_wal_headroom_bytes < outbox_pipeline_wal_retained_bytes
              and predict_linear(outbox_pipeline_wal_headroom_bytes[15m], 3600) < 0
            )
            or outbox_pipeline_condition{type="WalHealthy", reason="SlotIdle"}
          )
        for: 1m
        keep_firing_for: 2m
        labels: {severity: critical, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: PostgreSQL is about to invalidate a replication slot.
          description: >-
            The slot of {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }} is near a limit.
            {{ with printf `outbox_pipeline_condition{type="WalHealthy",pipeline_namespace=%q,pipeline=%q}`
            $labels.pipeline_namespace $labels.pipeline | query }}Its reason is {{ . | first | label "reason" }}.{{ end }}
          runbook_url: docs/alerts.md#outboxslotabouttobelost
          runbook_command: kubectl outbox runbook OutboxSlotAboutToBeLost

      - alert: OutboxSlotLost
        expr: max by (pipeline_namespace, pipeline) (outbox_pipeline_condition{type="WalHealthy", reason="SlotLost"})
        for: 2m
        keep_firing_for: 2m
        labels: {severity: critical, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: PostgreSQL has invalidated a replication slot.
          description: >-
            The slot of {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }} is lost and has not been replaced.
          runbook_url: docs/alerts.md#outboxslotlost
          runbook_command: kubectl outbox runbook OutboxSlotLost

      - alert: OutboxSlotUnobserved
        expr: |-
          max by (pipeline_namespace, pipeline) (outbox_pipeline_condition{type="WalHealthy", status="Unknown"})
          unless on (pipeline_namespace, pipeline) outbox_pipeline_slot_active
        for: 10m
        keep_firing_for: 2m
        labels: {severity: warning, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: The operator cannot see a replication slot, so its alerts are blind.
          description: >-
            The slot of {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }} cannot be read.
            {{ with printf `outbox_pipeline_condition{type="WalHealthy",pipeline_namespace=%q,pipeline=%q}`
            $labels.pipeline_namespace $labels.pipeline | query }}Its reason is {{ . | first | label "reason" }}.{{ end }}
          runbook_url: docs/alerts.md#outboxslotunobserved
          runbook_command: kubectl outbox runbook OutboxSlotUnobserved

      - alert: OutboxPartitionsRunningOut
        expr: |-
          max by (pipeline_namespace, pipeline) (
            outbox_pipeline_partition_horizon_timestamp_seconds - time() < outbox_pipeline_partition_ahead_seconds / 2
          )
        for: 5m
        keep_firing_for: 2m
        labels: {severity: warning, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: An outbox table is running out of partitions.
          description: >-
            The partitions of {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }}
            {{ if gt $value 0.0 }}end in {{ humanizeDuration $value }}{{ else }}have run out{{ end }}.
          runbook_url: docs/alerts.md#outboxpartitionsrunningout
          runbook_command: kubectl outbox runbook OutboxPartitionsRunningOut

      - alert: OutboxUpkeepFailing
        expr: |-
          max by (pipeline_namespace, pipeline) (
            outbox_pipeline_condition{type="PartitionsReady", status!="True", reason!="StrayRows"}
          )
          unless on (pipeline_namespace, pipeline) outbox_pipeline_suspended == 1
        for: 6h
        keep_firing_for: 2m
        labels: {severity: warning, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: Partitions or retention have long not been up to date.
          description: >-
            The table of {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }} is not kept up.
            {{ with printf `outbox_pipeline_condition{type="PartitionsReady",pipeline_namespace=%q,pipeline=%q}`
            $labels.pipeline_namespace $labels.pipeline | query }}Its reason is {{ . | first | label "reason" }}.{{ end }}
          runbook_url: docs/alerts.md#outboxupkeepfailing
          runbook_command: kubectl outbox runbook OutboxUpkeepFailing

      - alert: OutboxTableNotStreamed
        expr: |-
          max by (pipeline_namespace, pipeline) (
            outbox_pipeline_condition{type="TablesReady", status="False", reason!="TableMissing"}
          )
          unless on (pipeline_namespace, pipeline) outbox_pipeline_suspended == 1
        for: 15m
        keep_firing_for: 2m
        labels: {severity: critical, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: The events of an outbox table do not reach Kafka.
          description: >-
            {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }} does not stream every table.
            {{ with printf `outbox_pipeline_condition{type="TablesReady",pipeline_namespace=%q,pipeline=%q}`
            $labels.pipeline_namespace $labels.pipeline | query }}Its reason is {{ . | first | label "reason" }}.{{ end }}
          runbook_url: docs/alerts.md#outboxtablenotstreamed
          runbook_command: kubectl outbox runbook OutboxTableNotStreamed

      - alert: OutboxTokensNotRenewed
        expr: |-
          max by (pipeline_namespace, pipeline) (
            outbox_pipeline_condition{type="IdentityReady", reason=~"TokenUnavailable|TokenRefused"}
          )
          unless on (pipeline_namespace, pipeline) outbox_pipeline_suspended == 1
        for: 2m
        keep_firing_for: 2m
        labels: {severity: warning, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: A pipeline cannot renew its tokens.
          description: "{{ $labels.pipeline_namespace }}/{{ $labels.pipeline }} will stop when it next needs one."
          runbook_url: docs/alerts.md#outboxtokensnotrenewed
          runbook_command: kubectl outbox runbook OutboxTokensNotRenewed

      - alert: OutboxFailoverUnsafe
        expr: |-
          max by (pipeline_namespace, pipeline) (
            outbox_pipeline_condition{type="FailoverSafe", reason=~"EventsCouldBeLost|LeftoverSlot"}
          )
        for: 1h
        keep_firing_for: 2m
        labels: {severity: warning, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: The standbys lack a usable copy of a replication slot.
          description: >-
            {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }} is not safe in a failover.
            {{ with printf `outbox_pipeline_condition{type="FailoverSafe",pipeline_namespace=%q,pipeline=%q}`
            $labels.pipeline_namespace $labels.pipeline | query }}Its reason is {{ . | first | label "reason" }}.{{ end }}
          runbook_url: docs/alerts.md#outboxfailoverunsafe
          runbook_command: kubectl outbox runbook OutboxFailoverUnsafe

      - alert: OutboxTimelineForked
        expr: time() - max by (pipeline_namespace, pipeline) (outbox_pipeline_last_fork_timestamp_seconds) < 86400
        keep_firing_for: 2m
        labels: {severity: warning, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: Kafka holds events that the database has lost.
          description: >-
            A failover or restore took events from {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }}
            that it had delivered.
          runbook_url: docs/alerts.md#outboxtimelineforked
          runbook_command: kubectl outbox runbook OutboxTimelineForked

  - name: outbox-relays
    rules:
      - alert: OutboxEventsDelayed
        expr: max by (pipeline_namespace, pipeline) (outbox_relay_oldest_undelivered_event_age_seconds) > 300
        for: 1m
        keep_firing_for: 2m
        labels: {severity: critical, namespace: "{{ $labels.pipeline_namespace }}"}
        annotations:
          summary: An event has long waited for Kafka.
          description: >-
            An event of {{ $labels.pipeline_namespace }}/{{ $labels.pipeline }} has waited
            for {{ humanizeDuration $value }}.
          runbook_url: docs/alerts.md#outboxeventsdelayed
          runbook_command: kubectl outbox runbook OutboxEventsDelayed

  - name: outbox-operator
    rules:
      - alert: OutboxOperatorNoLeader
        expr: absent(outbox_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No outbox-operator leads, so the alerts on pipelines are blind.
          description: >-
            No replica leads, or Prometheus does not scrape the one that does.
          runbook_url: docs/alerts.md#outboxoperatornoleader
          runbook_command: kubectl outbox runbook OutboxOperatorNoLeader

      - alert: OutboxOperatorFailing
        expr: sum by (kind) (rate(outbox_operator_reconciles_total{result="error"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The outbox-operator keeps failing.
          description: >-
            Passes over an {{ $labels.kind }} fail, so its status may be out of date.
          runbook_url: docs/alerts.md#outboxoperatorfailing
          runbook_command: kubectl outbox runbook OutboxOperatorFailing
