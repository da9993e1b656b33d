//! SQL that takes locks for which inserts wait.
//!
//! Such a lock is taken in the last statement of its transaction, and that statement is bounded as a
//! whole. It reaches the server in one message with its `COMMIT`, so no lock waits on us or the network.

use outbox_crds::Reason;
use outbox_wire::Error;
use postgres_protocol::escape::escape_literal;

/// Leaves a fifth of the 100 ms that an insert may wait for the commit.
const HOLD: &str = "80ms";

/// PL/pgSQL as one statement.
pub(crate) fn block(body: &str) -> String {
    // A user's name can hold anything, and `check` shows the block to people.
    if body.contains("$$") {
        format!("DO {};", escape_literal(body))
    } else {
        format!("DO $${body}$$;")
    }
}

/// Runs `statements` within the bound, and commits.
pub(crate) fn finish(statements: &str) -> String {
    let block = block(&format!("BEGIN\n{statements}\nEND"));
    format!("SET LOCAL statement_timeout = '{HOLD}';\n{block}\nCOMMIT;")
}

/// The cause of `error`, in the same words whichever of our timeouts came first.
pub(crate) fn why(error: &Error) -> &str {
    match error.problem.reason {
        Reason::DatabaseBusy => "it gave way to other sessions' locks or load",
        _ => &error.problem.cause,
    }
}
