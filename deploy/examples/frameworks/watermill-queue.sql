-- The columns of Watermill's queue table for the topic jobs.
CREATE TABLE watermill_jobs (
    "offset" serial PRIMARY KEY,
    uuid varchar(36) NOT NULL,
    payload json,
    metadata json,
    acked boolean NOT NULL DEFAULT false,
    created_at timestamptz NOT NULL DEFAULT current_timestamp
);
