//! How the table is partitioned. Bounds come from the catalog, never from names, and take no lock to read.

use outbox_crds::{Identifier, TableName};
use outbox_wire::{Result, Session};
use serde::{Deserialize, Deserializer, de::Error};

use crate::{calendar::Range, catalog::OID};

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Partitioning {
    pub oid: u32,
    /// The column, if the table is partitioned by range of one column.
    pub key: Option<String>,
    /// The table's owner, quoted, unless that is this role.
    pub other_owner: Option<String>,
    /// Quoted.
    pub tablespace: Option<String>,
    pub full_identity: bool,
    /// An index finds the highest `tx` of each partition.
    pub tx_indexed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
pub(super) struct Relation {
    pub oid: u32,
    #[serde(deserialize_with = "table_name")]
    pub name: TableName,
}

#[derive(Clone, Debug, Deserialize)]
pub(super) struct Partition {
    #[serde(flatten)]
    pub relation: Relation,
    /// `None` for the default partition. Open ends read as the years 1 and 9999.
    pub range: Option<Range>,
    /// It is an ordinary table, and is not being detached.
    pub plain: bool,
}

fn table_name<'de, D: Deserializer<'de>>(from: D) -> std::result::Result<TableName, D::Error> {
    let [schema, name] = <[String; 2]>::deserialize(from)?.map(|part| Identifier::new(&part));
    Ok(TableName { schema: schema.map_err(Error::custom)?, name: name.map_err(Error::custom)? })
}

impl Partitioning {
    pub async fn read(session: &Session, table: &TableName) -> Result<Option<Self>> {
        let statement = format!(
            "SELECT c.oid::bigint, relreplident = 'f' AS full_identity,
                (SELECT attname FROM pg_partitioned_table JOIN pg_attribute ON attrelid = partrelid
                 WHERE partrelid = c.oid AND partstrat = 'r' AND partnatts = 1 AND attnum = partattrs[0]) AS key,
                quote_ident(nullif(pg_get_userbyid(relowner), current_user)) AS other_owner,
                (SELECT quote_ident(spcname) FROM pg_tablespace WHERE oid = reltablespace) AS tablespace,
                EXISTS (SELECT FROM pg_index JOIN pg_attribute ON (attrelid, attnum) = (indrelid, indkey[0])
                    WHERE indrelid = c.oid AND attname = 'tx' AND atttypid = 'xid8'::regtype AND attnotnull
                        AND indisvalid AND indpred IS NULL
                        AND (SELECT relam FROM pg_class WHERE oid = indexrelid)
                            = (SELECT oid FROM pg_am WHERE amname = 'btree')) AS tx_indexed
             FROM pg_class c WHERE c.oid = {OID}"
        );
        session.optional(&statement, &[&table.schema.as_str(), &table.name.as_str()]).await
    }

    /// In order of time. The key must be a time.
    pub async fn partitions(&self, session: &Session) -> Result<Vec<Partition>> {
        let time = |bound: &str| {
            format!(
                "least(greatest(CASE {bound} WHEN 'MINVALUE' THEN '-infinity' WHEN 'MAXVALUE' THEN 'infinity'
                    ELSE btrim({bound}, '''') END::timestamptz, '0001-01-01'), '9999-01-01')"
            )
        };
        // Given the partition's OID in place of 0, pg_get_expr would wait for its lock.
        let statement = format!(
            r"SELECT c.oid::bigint, ARRAY[nspname, relname] AS name, relkind = 'r' AND NOT inhdetachpending AS plain,
                CASE WHEN bounds IS NOT NULL THEN json_build_object('from', {}, 'to', {}) END AS range
             FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid JOIN pg_namespace n ON n.oid = relnamespace,
                regexp_match(pg_get_expr(relpartbound, 0), '^FOR VALUES FROM \((.*)\) TO \((.*)\)$') bounds
             WHERE inhparent = $1",
            time("bounds[1]"),
            time("bounds[2]"),
        );
        let mut partitions: Vec<Partition> = session.rows(&statement, &[&self.oid]).await?;
        partitions.sort_by_key(|partition| partition.range);
        Ok(partitions)
    }
}
