//! Streams a PostgreSQL outbox table to Kafka.
