-- The columns of Open Outbox's event table, less those of its lease.
CREATE TABLE openoutbox_events (
    event_id uuid PRIMARY KEY,
    event_type text NOT NULL,
    partition_key text,
    payload bytea NOT NULL,
    headers jsonb,
    status text NOT NULL DEFAULT 'PENDING',
    attempts int NOT NULL DEFAULT 0
);
