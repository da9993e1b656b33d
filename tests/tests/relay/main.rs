//! Scenarios with real PostgreSQL and Kafka, and no Kubernetes. One binary, so one shared broker.

mod dated;
mod secured;
mod stage;

mod bad_events;
mod check;
mod checkpoint;
mod connection;
mod dead_letters;
mod debezium;
mod delivery;
mod exactly_once;
mod examples;
mod failover;
mod failover_safe;
mod frameworks;
mod halts;
mod harness;
mod kafka_security;
mod lease;
mod messages;
mod ownership;
mod partitions;
mod provisioning;
mod publication;
mod quorum;
mod records;
mod recovery;
mod retention;
mod roles;
mod rotation;
mod shutdown;
mod tls;
mod topics;
mod trust;
mod wal;
