//! The state tables that format 1 lacks: those that `verify` writes or reads, and the proofs of a detached pipeline.

pub mod findings;
pub mod past;
pub(crate) mod status;
pub mod topics;

use outbox_crds::{Identifier, Pipeline, Problem, Reason, TableName};
use outbox_wire::{Result, Session};
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;

use crate::{
    privileges::{self, Kept},
    script,
};

/// Each with what the relay's role needs on it.
pub(crate) const TABLES: [(&str, &str); 6] = [
    ("findings", "SELECT, INSERT, UPDATE, DELETE"),
    ("verifications", "SELECT, INSERT, UPDATE, DELETE"),
    ("milestones", "SELECT, INSERT"),
    ("topics", "SELECT, INSERT, UPDATE"),
    ("discarded", "SELECT, INSERT"),
    ("proofs", "SELECT, INSERT, UPDATE, DELETE"),
];

fn names(schema: &Identifier) -> Vec<TableName> {
    TABLES.iter().flat_map(|(name, _)| TableName::new(schema.as_str(), name)).collect()
}

pub(crate) fn ddl(schema: &Identifier) -> String {
    let tables = include_str!("tables.sql").replace("outbox_operator.", &format!("{schema}."));
    tables + &privileges::close_tables(&names(schema), Kept::Nothing)
}

/// For a state schema of format 1. Other pipelines may share it, so each role gets what it has on `dead_letters`.
pub(crate) fn migration(schema: &Identifier) -> String {
    let tables = Vec::from_iter(names(schema).iter().map(ToString::to_string)).join(", ");
    let share = script::block(&format!(
        "DECLARE statement text; BEGIN FOR statement IN
    SELECT format('GRANT %s ON %s TO %s%s', privilege_type, {}, CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END,
        CASE WHEN is_grantable OR grantee = relowner THEN ' WITH GRANT OPTION' END)
    FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
    WHERE oid = {}::regclass AND pg_get_userbyid(grantee) <> current_user
LOOP EXECUTE statement; END LOOP; END",
        escape_literal(&tables),
        escape_literal(&format!("{schema}.dead_letters")),
    ));
    format!("{}\n{share}", ddl(schema))
}

/// Delivery needs none of these tables, so it goes on without them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum Presence {
    #[default]
    Usable,
    /// This role may make them, and that harms nobody.
    Due,
    /// Why they are not made.
    Missing(String),
    /// The role, which may not use them.
    Forbidden(String),
}

impl Presence {
    pub async fn read(session: &Session, pipeline: &Pipeline) -> Result<Self> {
        // A subscriber stops at a table that it lacks.
        let expression = "SELECT CASE
                WHEN count(c.oid) > 0 AND bool_and(has_table_privilege(c.oid, privilege)) THEN '\"usable\"'
                WHEN count(c.oid) > 0 THEN json_build_object('forbidden', quote_ident(current_user))
                WHEN bool_and(has_schema_privilege(n.oid, 'CREATE')) IS NOT TRUE
                    THEN json_build_object('missing', 'the role may not create tables there')
                ELSE coalesce((SELECT json_build_object('missing', format('the publication %I would take them in', pubname))
                    FROM pg_publication WHERE puballtables AND pubname <> $4 LIMIT 1), '\"due\"') END
            FROM unnest($2::text[], $3::text[]) AS needs (name, privileges)
            LEFT JOIN pg_namespace n ON nspname = $1
            LEFT JOIN pg_class c ON relnamespace = n.oid AND relname = needs.name,
            unnest(string_to_array(privileges, ', ')) privilege";
        let (names, privileges): (Vec<_>, Vec<_>) = TABLES.into_iter().unzip();
        let (schema, publication) = (pipeline.state_schema.as_str(), pipeline.publication.as_str());
        session.value(expression, &[&schema, &names, &privileges, &publication]).await
    }

    pub fn problem(&self, schema: &Identifier) -> Option<Problem> {
        let lacks = format!("the schema {schema} lacks the tables of verify");
        Some(match self {
            Self::Usable => return None,
            Self::Due => Problem::new(Reason::NotProvisioned, lacks),
            Self::Missing(why) => Problem::new(Reason::PrivilegeMissing, format!("{lacks}, and {why}"))
                .with_remedy("Run postgres/src/state/verify/tables.sql on each subscriber and then here, as the schema's owner."),
            Self::Forbidden(role) => {
                let tables = Vec::from_iter(names(schema).iter().map(ToString::to_string)).join(", ");
                Problem::new(Reason::PrivilegeMissing, format!("the role {role} may not use the tables of verify"))
                    .with_remedy(format!("Run GRANT SELECT, INSERT, UPDATE, DELETE ON {tables} TO {role}."))
            }
        })
    }
}

/// Why the tables cannot be used, if they cannot.
pub async fn obstacle(session: &Session, pipeline: &Pipeline) -> Result<Option<Problem>> {
    Ok(Presence::read(session, pipeline).await?.problem(&pipeline.state_schema))
}
