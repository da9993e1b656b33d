//! Bad events, parked whole or as a reference to their row until a task sends them.

use std::collections::BTreeMap;

use outbox_crds::{Identifier, Pipeline, TableName, status};
use outbox_model::{DeadLetter, DeadLetterBody, DeadLetterUsage, Parking, Table, Value, Values};
use outbox_wire::{Charset, Frame, Parameters, Result, Session};
use postgres_protocol::escape::escape_literal;
use serde::Deserialize;
use tokio_postgres::types::Json;

use super::{
    mended_row,
    schema::explain_absence,
    text::{start_of, storable},
};
use crate::catalog::OID;

const GONE: &str = "its row is no longer in the table";
const STORED_BYTES: &str = "coalesce(pg_column_size(columns), pg_column_size(message), 0)";

/// Values that tell one row of the outbox from all others.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct RowKey(BTreeMap<String, String>);

impl RowKey {
    /// Holds for the row, if it is called `outbox`. A literal takes the type of its column.
    pub fn condition(&self) -> String {
        let equal = |(name, value): (&String, &String)| match Identifier::new(name) {
            Ok(name) => format!("outbox.{name} = {}", escape_literal(value)),
            Err(_) => "false".into(),
        };
        let all = self.0.iter().map(equal).reduce(|all, one| format!("{all} AND {one}"));
        all.unwrap_or("false".into())
    }

    /// By the primary key or else the id, if that finds exactly one row.
    pub(super) async fn find(
        session: &Session,
        table: &TableName,
        values: &Values,
        id_columns: &[String],
    ) -> Result<Option<Self>> {
        let primary = format!(
            "ARRAY(SELECT attname FROM pg_index JOIN pg_attribute ON attrelid = indrelid AND attnum = ANY (indkey)
                WHERE indrelid = {OID} AND indisprimary)"
        );
        let primary: Vec<String> =
            session.value(&primary, &[&table.schema.as_str(), &table.name.as_str()]).await?;
        for columns in [&primary[..], id_columns] {
            let pair =
                |name: &String| Some((name.clone(), values.get(name)?.as_ref()?.text()?.into()));
            let Some(key) = columns.iter().map(pair).collect::<Option<_>>().map(Self) else {
                continue;
            };
            if key.0.is_empty() {
                continue;
            }
            let count = format!("SELECT count(*) FROM {table} outbox WHERE {}", key.condition());
            let count = session.value::<u64>(&count, &[]).await;
            if count.map_err(|error| {
                error.during(format!("finding it by {columns:?}, which need an index"))
            })? == 1
            {
                return Ok(Some(key));
            }
        }
        Ok(None)
    }
}

/// A row of the table `dead_letters`.
#[derive(Debug, Deserialize)]
pub struct DeadLetterRow {
    pub seq: i64,
    columns: Option<Values>,
    /// `columns` is not what was parked.
    is_edited: bool,
    /// In hexadecimal.
    message: Option<String>,
    reference: Option<RowKey>,
    pub table: Option<TableName>,
}

impl DeadLetterRow {
    /// The first after `seq` that has one of `ids`, or any id if none is given, and is older than the task.
    pub async fn next(
        session: &Session,
        pipeline: &Pipeline,
        (task, ids): (i64, &[String]),
        seq: i64,
    ) -> Result<Option<Self>> {
        let statement = format!(
            "SELECT seq, columns, encode(message, 'hex') AS message, reference,
                digest NOT IN (SELECT sha256(convert_to(columns::text, 'UTF8')
                        || convert_to(CASE WHEN id IS NULL THEN reason ELSE '' END || scope, 'UTF8'))
                    FROM unnest(ARRAY['', format('\"%s\".\"%s\"', replace(table_schema, '\"', '\"\"'), replace(table_name, '\"', '\"\"'))]) scope)
                    IS NOT FALSE AS is_edited,
                CASE WHEN table_name IS NOT NULL THEN json_build_object('schema', table_schema, 'name', table_name) END AS table
             FROM {0}.dead_letters
             WHERE slot = $1 AND seq > $2 AND (coalesce(id, '') = ANY ($3) OR cardinality($3) = 0)
                AND parked_at <= (SELECT created_at FROM {0}.tasks WHERE id = $4)
             ORDER BY seq LIMIT 1",
            pipeline.state_schema
        );
        session.optional(&statement, &[&pipeline.slot.as_str(), &seq, &ids, &task]).await
    }

    /// The event, or else why it cannot be had. Its row counts before the parked copy, unless someone has edited that.
    pub async fn open(
        self,
        session: &Session,
        pipeline: &Pipeline,
        outbox: Option<&Table>,
    ) -> Result<std::result::Result<DeadLetterBody, String>> {
        Ok(match (self.columns, self.message, self.reference.zip(outbox)) {
            (Some(copy), ..) => {
                let mut row = None;
                if let Some(table) = outbox.filter(|_| !self.is_edited)
                    && let Some(key) = mended_row::find(session, pipeline, table, &copy).await?
                {
                    row = key.read(session, table).await?.ok();
                    row.take_if(|row| mended_row::was_cleared(pipeline, table, &copy, row));
                }
                Ok(DeadLetterBody::Row(row.unwrap_or(copy)))
            }
            (_, Some(digits), _) => {
                hex::decode(digits).map(DeadLetterBody::Message).map_err(|why| why.to_string())
            }
            (.., Some((key, table))) => key.read(session, table).await?.map(DeadLetterBody::Row),
            _ => Err(GONE.into()),
        })
    }
}

impl RowKey {
    /// The row's values, or else why they cannot be had.
    async fn read(
        &self,
        session: &Session,
        table: &Table,
    ) -> Result<std::result::Result<Values, String>> {
        // Unlike a cast, format gives the text that the stream does.
        let text = |name: Identifier| {
            format!("CASE WHEN num_nulls(outbox.{name}) = 0 THEN format('%s', outbox.{name}) END")
        };
        let names: Vec<&str> = table.streamed().map(|column| column.name.as_str()).collect();
        let texts = Vec::from_iter(names.iter().flat_map(|name| Identifier::new(name)).map(text));
        #[derive(Deserialize)]
        struct Found {
            values: Option<BTreeMap<String, Option<String>>>,
        }
        let charset = session.charset().await?;
        let is_in_hex = charset != Charset::Converted;
        let sent = match is_in_hex {
            true => {
                "ARRAY(SELECT encode(convert_to(one, 'SQL_ASCII'), 'hex') FROM unnest(texts) one)"
            }
            false => "texts",
        };
        let value = |(name, text): (String, Option<String>)| {
            let value = text.map(|text| {
                let mut bytes = Vec::new();
                match is_in_hex {
                    true => charset.decode(&hex::decode(text).unwrap_or_default(), &mut bytes),
                    false => bytes = text.into(),
                }
                Value::new(&bytes, table.type_of(&name).unwrap_or_default())
            });
            (name, value)
        };
        let statement = format!(
            "SELECT CASE WHEN (SELECT sum(octet_length(one)) FROM unnest(texts) one) <= {}
                THEN json_object($1, {sent}) END AS values
             FROM (SELECT ARRAY[{}] AS texts FROM {} outbox WHERE {} LIMIT 1) found",
            Frame::MAX_BYTES,
            texts.join(", "),
            table.name,
            self.condition()
        );
        Ok(match session.optional(&statement, &[&names]).await? {
            Some(Found { values: Some(values) }) => Ok(values.into_iter().map(value).collect()),
            Some(_) => Err(format!("its row is still larger than {} MiB", Frame::MAX_BYTES >> 20)),
            None => Err(GONE.into()),
        })
    }
}

/// Whether the rows of a committed transaction cannot be seen yet. The stream does not wait for that.
pub async fn is_commit_hidden(session: &Session, xid: u32) -> Result<bool> {
    let locked = "EXISTS (SELECT FROM pg_locks WHERE transactionid::text = $1 AND granted)";
    session.value(locked, &[&xid.to_string()]).await
}

/// An event that comes again after a restart is parked once. Two equal events with no id are told apart by
/// their reasons, which give their places in the stream.
pub async fn park(
    letter: DeadLetter,
    has_room: bool,
    session: &Session,
    pipeline: &Pipeline,
) -> Result<Parking> {
    let table = pipeline.table.as_ref().or(letter.table.as_ref());
    let (table, columns, message, reference) = match (letter.body, table) {
        (DeadLetterBody::Message(content), _) => (None, None, Some(content), None),
        (DeadLetterBody::Row(values), table) => (table, Some(Json(values)), None, None),
        (DeadLetterBody::Oversize(..), None) => return Ok(Parking::NoRow),
        (DeadLetterBody::Oversize(values, id), Some(table)) => {
            let Some(key) = RowKey::find(session, table, &values, &id).await? else {
                return Ok(Parking::NoRow);
            };
            (Some(table), None, None, Some(Json(key.0)))
        }
    };
    let statement = format!(
        "WITH letter AS (SELECT sha256(coalesce($7, convert_to(coalesce($6::jsonb, $8::jsonb)::text, 'UTF8'))
                || convert_to(CASE WHEN $4::text IS NULL THEN $5::text ELSE '' END || $10, 'UTF8')) AS digest),
            parked AS (INSERT INTO {0}.dead_letters (slot, table_schema, table_name, id, reason, columns, message, reference, digest)
                SELECT $1, $2, $3, $4, $5, $6, $7, $8, digest FROM letter WHERE $9
                ON CONFLICT (slot, digest) DO NOTHING RETURNING {STORED_BYTES} AS bytes)
         SELECT (TABLE parked), EXISTS (SELECT FROM {0}.dead_letters JOIN letter USING (digest) WHERE slot = $1)",
        pipeline.state_schema
    );
    let (schema, name) = table.map(|table| (table.schema.as_str(), table.name.as_str())).unzip();
    let (slot, reason) = (pipeline.slot.as_str(), storable(session, &letter.reason).await?);
    let id = match &letter.id {
        Some(id) => Some(storable(session, id).await?),
        None => None,
    };
    // Two tables may have equal rows.
    let scope =
        table.filter(|_| pipeline.has_table_list()).map(TableName::to_string).unwrap_or_default();
    let values: Parameters<'_> =
        &[&slot, &schema, &name, &id, &reason, &columns, &message, &reference, &has_room, &scope];
    let answer = session.write_one(&statement, values).await?;
    Ok(match (answer.try_get::<_, Option<i32>>(0)?, answer.try_get(1)?) {
        (Some(bytes), _) => Parking::Parked(bytes.unsigned_abs().into()),
        (None, false) if !has_room => Parking::Full,
        (None, _) => Parking::AlreadyParked,
    })
}

/// No payload is read.
pub async fn usage(session: &Session, pipeline: &Pipeline) -> Result<DeadLetterUsage> {
    let statement = format!(
        "SELECT count(*), coalesce(sum({STORED_BYTES}), 0) AS bytes FROM {}.dead_letters WHERE slot = $1",
        pipeline.state_schema
    );
    session.row(&statement, &[&pipeline.slot.as_str()]).await
}

/// The newest few. No payload is read, and each text is bounded.
pub(crate) async fn recent(
    session: &Session,
    pipeline: &Pipeline,
) -> Result<Vec<status::DeadLetter>> {
    let statement = format!(
        r#"SELECT {} AS id, {} AS reason,
            to_char(parked_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"') AS "parkedAt"
         FROM {}.dead_letters WHERE slot = $1 ORDER BY seq DESC LIMIT 20"#,
        start_of("id"),
        start_of("reason"),
        pipeline.state_schema
    );
    session.rows(&statement, &[&pipeline.slot.as_str()]).await
}

/// One of `ids` that no letter has.
pub async fn unknown(
    session: &Session,
    pipeline: &Pipeline,
    ids: &[String],
) -> Result<Option<String>> {
    let expression = format!(
        "SELECT unnest($2::text[]) EXCEPT SELECT coalesce(id, '') FROM {}.dead_letters WHERE slot = $1 LIMIT 1",
        pipeline.state_schema
    );
    session.value(&expression, &[&pipeline.slot.as_str(), &ids]).await
}

/// Removes a letter that Kafka has acknowledged, and counts it for the task.
pub async fn sent(session: &Session, pipeline: &Pipeline, seq: i64, task: i64) -> Result<()> {
    let statement = format!(
        "WITH sent AS (DELETE FROM {0}.dead_letters WHERE seq = $1)
         UPDATE {0}.tasks SET events = events + 1 WHERE id = $2",
        pipeline.state_schema
    );
    session.execute(&statement, &[&seq, &task]).await.map(drop)
}

/// Removes the letters with one of `ids` that are older than the task, and notes that they are withheld on purpose.
pub async fn discard(
    session: &Session,
    pipeline: &Pipeline,
    task: i64,
    ids: &[String],
) -> Result<()> {
    let statement = format!(
        "WITH removed AS (DELETE FROM {0}.dead_letters WHERE slot = $1 AND coalesce(id, '') = ANY ($2)
            AND parked_at <= (SELECT created_at FROM {0}.tasks WHERE id = $3) RETURNING id)
         INSERT INTO {0}.discarded (slot, event_id, discarded_at) SELECT $1, id, now() FROM removed",
        pipeline.state_schema
    );
    let discarded = session.execute(&statement, &[&pipeline.slot.as_str(), &ids, &task]).await;
    discarded.map(drop).map_err(|error| explain_absence(error, pipeline))
}

/// Retention knows by its table's name which row a letter refers to.
pub(crate) async fn follow_rename(
    session: &Session,
    pipeline: &Pipeline,
    table: &TableName,
) -> Result<()> {
    let statement = format!(
        "UPDATE {}.dead_letters SET table_schema = $2, table_name = $3
         WHERE slot = $1 AND reference IS NOT NULL AND (table_schema, table_name) <> ($2, $3)",
        pipeline.state_schema
    );
    let [schema, name] = table.parts();
    session.execute(&statement, &[&pipeline.slot.as_str(), &schema, &name]).await.map(drop)
}

pub async fn refused(session: &Session, pipeline: &Pipeline, seq: i64, why: &str) -> Result<()> {
    // The reason of a letter with no id gives its place in the stream, and is a part of its digest.
    let statement = format!(
        "UPDATE {}.dead_letters SET reason = $2 WHERE seq = $1 AND id IS NOT NULL",
        pipeline.state_schema
    );
    session.execute(&statement, &[&seq, &storable(session, why).await?]).await.map(drop)
}
