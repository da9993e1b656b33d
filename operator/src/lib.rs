//! The Kubernetes controller for OutboxPipeline.
