-- The columns of Watermill's table for the topic orders.
CREATE TABLE watermill_orders (
    "offset" bigserial,
    uuid varchar(36) NOT NULL,
    created_at timestamp NOT NULL DEFAULT current_timestamp,
    payload json,
    metadata json,
    transaction_id xid8 NOT NULL,
    PRIMARY KEY (transaction_id, "offset")
);
