-- The events that each consumer group has handled. An id may be any bytes, and longer than an
-- index entry, so the key holds its digest.
CREATE TABLE processed_events (
    consumer_group text NOT NULL,
    id bytea NOT NULL,
    id_sha256 bytea NOT NULL,
    processed_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (consumer_group, id_sha256)
);
CREATE INDEX ON processed_events (consumer_group, processed_at);
