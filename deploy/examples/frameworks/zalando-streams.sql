-- The columns of a stream table of Zalando's Postgres operator.
CREATE TABLE order_outbox (
    id bigserial,
    payload jsonb
);
