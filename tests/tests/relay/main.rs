//! Scenarios with real PostgreSQL and Kafka, and no Kubernetes. One binary, so one shared broker.

mod harness;
