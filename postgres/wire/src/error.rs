//! Maps whatever goes wrong with PostgreSQL to a reason that users can act on.

use std::{fmt, io};

use outbox_crds::{Problem, Reason};

use crate::SqlState;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, thiserror::Error)]
#[error("{problem}")]
pub struct Error {
    pub problem: Problem,
    code: Option<SqlState>,
}

impl Error {
    /// The server's detail is left out, since it can quote a row, and so is any part of the message that may.
    pub fn server(code: SqlState, message: &str) -> Self {
        let reason = match code.as_str() {
            "28000" | "28P01" => Reason::AuthenticationFailed,
            "3D000" => Reason::DatabaseMissing,
            "42501" => Reason::PrivilegeMissing,
            "53300" | "53400" => Reason::ServerLimitReached,
            "55006" => Reason::SlotInUse,
            "55P03" | "57014" | "40P01" => Reason::DatabaseBusy,
            "25006" => Reason::DatabaseReadOnly,
            code if code.starts_with("57P") || code.starts_with("08") => {
                Reason::DatabaseUnreachable
            }
            _ => Reason::DatabaseError,
        };
        let message = match code.as_str() {
            // About a setting.
            "22023" => message,
            // The rest is the value, in the quotation marks of the server's language.
            code if code.starts_with("22") => {
                message.split([':', '"', '«', '»', '„', '“']).next().unwrap_or_default().trim_end()
            }
            code if code.starts_with("P0") => "a trigger or function failed; its log has the text",
            _ => message,
        };
        let cause = format!("PostgreSQL said: {message} (SQLSTATE {})", code.as_str());
        Self { problem: Problem::new(reason, cause), code: Some(code) }
    }

    pub fn new(reason: Reason, cause: impl Into<String>) -> Self {
        Problem::new(reason, cause).into()
    }

    /// The server sent something that PostgreSQL would not.
    pub fn protocol(what: impl fmt::Display) -> Self {
        Self::new(Reason::DatabaseError, format!("PostgreSQL's answer makes no sense: {what}"))
    }

    /// A row is not of the form that we write. Serde's own text would quote the value.
    pub fn misshapen(error: serde_json::Error) -> Self {
        let text = error.to_string();
        match text.rsplit_once(", expected ") {
            Some((_, expected)) => Self::protocol(format!("a value is not {expected}")),
            None => Self::protocol(text),
        }
    }

    pub fn with_code(self, code: SqlState) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn is(&self, code: SqlState) -> bool {
        self.code == Some(code)
    }

    /// The same error, saying what was being done.
    pub fn during(mut self, what: impl fmt::Display) -> Self {
        self.problem.cause = format!("{what}: {}", self.problem.cause);
        self
    }
}

impl From<Problem> for Error {
    fn from(problem: Problem) -> Self {
        Self { problem, code: None }
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        error.problem
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::new(Reason::DatabaseUnreachable, format!("the connection failed: {error}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_that_the_server_quotes_is_left_out() {
        for (message, kept) in [
            (
                r#"invalid input syntax for type uuid: "secret""#,
                "invalid input syntax for type uuid",
            ),
            ("la valeur « secret » est en dehors des limites", "la valeur"),
        ] {
            let cause = Error::server(SqlState::new("22P02"), message).problem.cause;
            assert_eq!(cause, format!("PostgreSQL said: {kept} (SQLSTATE 22P02)"));
        }
    }
}
