//! What the operator and the relay do in PostgreSQL.
