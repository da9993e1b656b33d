-- The table that `outbox.create: true` makes, for those who run their own migrations.
-- Run it as the pipeline's role. In the pipeline, set `outbox.partitions: {}` to have partitions
-- made ahead, and `delivery.onGap: Recover` if nothing but retention deletes or changes rows.

CREATE TABLE outbox_events (
    id uuid NOT NULL DEFAULT gen_random_uuid(),
    created_at timestamptz NOT NULL DEFAULT clock_timestamp(),
    aggregate_type text NOT NULL,
    aggregate_id text NOT NULL,
    event_type text NOT NULL,
    payload jsonb,
    headers jsonb,
    traceparent text,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    tx xid8 NOT NULL DEFAULT pg_current_xact_id(),
    PRIMARY KEY (created_at, id)
) PARTITION BY RANGE (created_at);
CREATE INDEX ON outbox_events (aggregate_type, aggregate_id, seq);
CREATE INDEX ON outbox_events (tx);
CREATE TABLE outbox_events_default PARTITION OF outbox_events DEFAULT;

-- Today and seven days ahead, in UTC, so that the first events stay out of the default partition.
DO $$
DECLARE
    day date;
BEGIN
    FOR ahead IN 0..7 LOOP
        day := (now() AT TIME ZONE 'UTC')::date + ahead;
        EXECUTE format(
            'CREATE TABLE %I PARTITION OF outbox_events FOR VALUES FROM (%L) TO (%L)',
            'outbox_events_' || to_char(day, 'YYYYMMDD'),
            to_char(day, 'YYYY-MM-DD') || ' 00:00+00',
            to_char(day + 1, 'YYYY-MM-DD') || ' 00:00+00');
    END LOOP;
END
$$;
