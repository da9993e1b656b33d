//! The resource types of outbox-operator.
