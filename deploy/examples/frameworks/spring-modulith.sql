-- The columns of Spring Modulith's event publication registry.
CREATE TABLE event_publication (
    id uuid PRIMARY KEY,
    listener_id text NOT NULL,
    event_type text NOT NULL,
    serialized_event text NOT NULL,
    publication_date timestamptz NOT NULL,
    completion_date timestamptz,
    -- Version 1 of the schema ends here. The pipeline is the same.
    status text,
    completion_attempts int,
    last_resubmission_date timestamptz
);
