CREATE TABLE outbox_operator.findings (
    slot text NOT NULL,
    task bigint NOT NULL,
    kind text NOT NULL,
    event_id text,
    outbox_table text,
    topic text,
    kafka_partition int,
    kafka_offset bigint,
    detail text,
    repaired boolean,
    digest bigint NOT NULL,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    PRIMARY KEY (slot, task, digest, seq)
);
CREATE TABLE outbox_operator.verifications (
    slot text NOT NULL,
    task bigint NOT NULL,
    progress jsonb,
    verdict jsonb,
    PRIMARY KEY (slot, task)
);
CREATE TABLE outbox_operator.milestones (
    slot text NOT NULL,
    seq bigint GENERATED ALWAYS AS IDENTITY,
    milestone jsonb NOT NULL,
    writer xid NOT NULL,
    PRIMARY KEY (slot, seq)
);
CREATE TABLE outbox_operator.topics (
    slot text NOT NULL,
    topic text NOT NULL,
    marks jsonb NOT NULL,
    loss jsonb,
    first_written_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (slot, topic)
);
CREATE TABLE outbox_operator.discarded (
    slot text NOT NULL,
    event_id text,
    discarded_at timestamptz NOT NULL DEFAULT now()
);
ALTER TABLE outbox_operator.discarded REPLICA IDENTITY FULL;
CREATE TABLE outbox_operator.proofs (
    slot text,
    outbox text,
    proof jsonb NOT NULL,
    PRIMARY KEY (slot, outbox)
);
