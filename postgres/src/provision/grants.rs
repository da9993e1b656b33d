//! What the relay's role needs on objects that belong to `postgres.owner`, and no more.

use outbox_crds::{Pipeline, Problem, Reason};
use outbox_wire::{Result, Session};
use serde::Deserialize;
use serde_json::json;

use crate::{journal, state::verify};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub(super) enum Scope {
    State,
    Outbox,
}

/// Privileges on one schema or table that the relay's role lacks.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct MissingGrant {
    scope: Scope,
    /// Quoted for SQL, like `role`.
    object: String,
    role: String,
    privileges: String,
    /// Whether the owner may grant them; `None` if there is no such object.
    grantable: Option<bool>,
}

impl MissingGrant {
    /// Empty unless `session` is the owner's.
    pub async fn all(
        session: &Session,
        pipeline: &Pipeline,
        has_journal: bool,
    ) -> Result<Vec<Self>> {
        let Some(role) = session.acts_for() else { return Ok(Vec::new()) };
        let state = pipeline.state_schema.as_str();
        let mut needs = json!([
            ["State", state, null, "USAGE"],
            ["State", state, "pipelines", "SELECT, UPDATE"],
            ["State", state, "tasks", "SELECT, INSERT, UPDATE"],
            ["State", state, "dead_letters", "SELECT, INSERT, UPDATE, DELETE"],
            ["State", state, "removals", "SELECT"],
        ]);
        if let Some(needs) = needs.as_array_mut() {
            needs
                .extend(verify::TABLES.map(|(name, rights)| json!(["State", state, name, rights])));
        }
        if let Some((needs, outbox)) = needs.as_array_mut().zip(pipeline.table.as_ref()) {
            let ([schema, table], journal) = (outbox.parts(), journal::name(outbox).name);
            needs.push(json!(["Outbox", schema, null, "USAGE"]));
            needs.push(json!(["Outbox", schema, table, "SELECT"]));
            needs.extend(has_journal.then(|| json!(["Outbox", schema, journal, "SELECT"])));
        }
        // Given a list, has_table_privilege is content with any one of it.
        let statement = "SELECT need ->> 0 AS scope, need ->> 3 AS privileges, quote_ident($2::text) AS role,
                coalesce(quote_ident(need ->> 1) || '.' || quote_ident(need ->> 2),
                    'SCHEMA ' || quote_ident(need ->> 1)) AS object, grantable
            FROM jsonb_array_elements($1) WITH ORDINALITY AS needs (need, place)
            LEFT JOIN pg_namespace n ON nspname = need ->> 1
            LEFT JOIN pg_class c ON relnamespace = n.oid AND relname = need ->> 2,
            LATERAL (SELECT
                bool_and(CASE WHEN one = 'USAGE' THEN has_schema_privilege($2::text::name, n.oid, one)
                    ELSE has_table_privilege($2::text::name, c.oid, one) END) AS held,
                bool_and(CASE WHEN one = 'USAGE' THEN has_schema_privilege(n.oid, one || ' WITH GRANT OPTION')
                    ELSE has_table_privilege(c.oid, one || ' WITH GRANT OPTION') END) AS grantable
                FROM unnest(string_to_array(need ->> 3, ', ')) one) rights
            WHERE held IS NOT TRUE ORDER BY place";
        let mut missing: Vec<Self> = session.rows(statement, &[&needs, &role]).await?;
        // Delivery needs none of these tables, and the features that do say what they lack.
        let is_optional = |lack: &Self| {
            let is_named = |(name, _): &(&str, _)| lack.object.ends_with(&format!(".{name}"));
            lack.scope == Scope::State && verify::TABLES.iter().any(is_named)
        };
        missing.retain(|lack| lack.grantable != Some(false) || !is_optional(lack));
        Ok(missing)
    }

    fn grant(&self) -> String {
        format!("GRANT {} ON {} TO {};", self.privileges, self.object, self.role)
    }
}

/// The grants for the objects of `scope` that exist or, if `creating`, are about to. Each starts a line.
pub(super) fn sql(
    missing_grants: &[MissingGrant],
    scope: Scope,
    creating: bool,
) -> std::result::Result<String, Problem> {
    let due = |lack: &&MissingGrant| lack.scope == scope && (creating || lack.grantable.is_some());
    let due = missing_grants.iter().filter(due);
    let refused = Vec::from_iter(due.clone().filter(|lack| lack.grantable == Some(false)));
    let Some(MissingGrant { role, .. }) = refused.first() else {
        return Ok(due.map(|lack| format!("\n{}", lack.grant())).collect());
    };
    let lacks = refused.iter().map(|lack| format!("{} on {}", lack.privileges, lack.object));
    let lacks = Vec::from_iter(lacks).join(" and ");
    let cause = format!("the role {role} lacks {lacks}, and postgres.owner may not grant it");
    let grants = Vec::from_iter(refused.iter().map(|lack| lack.grant())).join(" ");
    Err(Problem::new(Reason::PrivilegeMissing, cause)
        .with_remedy(format!("Have its owner run {grants}")))
}
