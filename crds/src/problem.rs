//! A failure as users meet it, the same in conditions, Events and logs.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::Reason;

/// What is wrong, and what to do. It never holds a credential or a payload.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Problem {
    pub reason: Reason,
    pub cause: String,
    /// Takes the place of the reason's general remedy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    remedy: Option<String>,
    /// What a task calls the bad event that the pipeline halts at, if that can be parked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub event: Option<String>,
}

impl Problem {
    pub fn new(reason: Reason, cause: impl Into<String>) -> Self {
        Self { reason, cause: cause.into(), remedy: None, event: None }
    }

    /// A field of the spec that cannot be used as written.
    pub fn invalid(field: &str, why: impl fmt::Display) -> Self {
        Self::new(Reason::InvalidSpec, format!("spec.{field}: {why}"))
    }

    pub fn no_table_matches() -> Self {
        Self::new(Reason::TableMissing, "no table matches outbox.tables")
            .with_remedy("Create one, or correct the list. Case matters.")
    }

    pub fn detached() -> Self {
        Self::new(Reason::Detached, "the pipeline has no slot, and leaves the database alone")
    }

    pub fn tokens_fresh() -> Self {
        Self::new(Reason::TokensFresh, Reason::TokensFresh.meaning())
    }

    pub fn with_remedy(self, remedy: impl Into<String>) -> Self {
        Self { remedy: Some(remedy.into()), ..self }
    }

    pub fn remedy(&self) -> &str {
        self.remedy.as_deref().unwrap_or(self.reason.remedy())
    }

    /// Cause and remedy, as the message of a condition or an Event.
    pub fn message(&self) -> String {
        format!("{}. {}", self.cause.trim_end_matches('.'), self.remedy()).trim_end().to_owned()
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.reason, self.message())
    }
}

impl std::error::Error for Problem {}
