//! What the relay tells of its work, beside status and log.

mod metrics;

pub use metrics::Metrics;
