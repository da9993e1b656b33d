//! Drops expired partitions whose rows are all delivered.
//!
//! A late insert can still reach an expired partition, so that partition alone is closed to writes from
//! before its rows are examined until it is gone. The examination gives way as soon as anyone waits for it.

use std::time::{Duration, Instant};

use outbox_crds::{Problem, Reason};
use outbox_wire::Result;
use postgres_protocol::escape::escape_literal;

use super::{Maintenance, partitioning::Relation, readers::Readers};
use crate::{journal, removals, scan::written_by, script, state::SweepCursor};

/// How many blocks are examined between two looks for a waiting insert.
const STRIDE: u32 = 128;
/// A partition that takes longer to examine is emptied by a sweep first.
const EXAMINATION: &str = "3s";
/// Where the script leaves its [`Finding`].
const FINDING: &str = "outbox_operator.finding";

#[derive(serde::Deserialize)]
enum Finding {
    Delivered,
    /// This transaction's row may not be.
    Undelivered(u64),
    /// A dead letter refers to one of its rows.
    Referred,
    /// A pipeline has yet to see whether it brought rows with it.
    Unexamined,
    TooLarge,
}

impl Maintenance<'_> {
    pub(super) async fn expire(&mut self, partitions: &[Relation]) {
        if self.notes.drops_resume.is_some_and(|resume| resume > self.observed.now) {
            return;
        }
        self.notes.drop_trouble = None;
        let mut wasted = Duration::ZERO;
        for partition @ Relation { name, oid } in super::for_a_while(partitions) {
            let began = Instant::now();
            let trouble = match self.session.transaction(self.drop(partition)).await {
                Ok((Finding::Delivered, _)) => {
                    self.did(format!("drop the expired partition {name}"));
                    continue;
                }
                Ok((Finding::Undelivered(transaction), readers)) => {
                    Some(readers.awaiting(transaction))
                }
                Ok((Finding::Unexamined, readers)) => {
                    readers.require_examined(&self.observed.print, partition).err()
                }
                Ok((Finding::Referred, _)) => Some(
                    Problem::new(
                        Reason::RetentionHeld,
                        format!("a dead letter refers to a row of {name}"),
                    )
                    .with_remedy(
                        "Shrink the row and retry the dead letter, or discard the dead letter.",
                    ),
                ),
                Ok((Finding::TooLarge, _)) => {
                    self.notes.cursor.get_or_insert(SweepCursor { relation: *oid, block: 0 });
                    None
                }
                Err(error) => {
                    let cause =
                        format!("could not drop the partition {name}: {}", script::why(&error));
                    self.notes
                        .drop_trouble
                        .get_or_insert(Problem::new(Reason::RetentionFailed, cause));
                    // The next would meet the same lock, and make inserts wait again.
                    if error.problem.reason == Reason::DatabaseBusy {
                        wasted += began.elapsed();
                        break;
                    }
                    None
                }
            };
            self.notes.drop_trouble = self.notes.drop_trouble.take().or(trouble);
            wasted += began.elapsed();
        }
        // Vain attempts get a twentieth of the time at most.
        let resume = self.observed.now.checked_add(20 * wasted).ok();
        self.notes.drops_resume = resume.filter(|_| wasted > Duration::from_millis(250));
    }

    async fn drop(&self, partition: &Relation) -> Result<(Finding, Readers)> {
        let table = &self.observed.policy.table;
        let readers = Readers::pin(self.session, self.pipeline, table).await?;
        let (horizon, now) = (readers.horizon()?, &self.observed.print);
        if readers.require_examined(now, partition).is_err() {
            return Ok((Finding::Unexamined, readers));
        }
        let referred = format!(
            "EXISTS (SELECT FROM {} outbox WHERE {})",
            partition.name,
            readers.is_referred()
        );
        if !readers.referred.is_empty() && self.session.value(&referred, &[]).await? {
            return Ok((Finding::Referred, readers));
        }
        let drop = format!(
            r#"IF current_setting('{FINDING}') = '"Delivered"' THEN DROP TABLE {}; END IF;"#,
            partition.name
        );
        // An insert can give `tx` any value, so it counts only where the journal knows of no late insert.
        let by_index = self.observed.partitioning.tx_indexed
            && readers.all_have_journal_of(now)
            && !journal::has_insert_since(self.session, table, horizon, partition.oid).await?;
        let script = format!(
            "SET LOCAL enable_seqscan = off; SET LOCAL lock_timeout = '60ms';\n{}\n{}",
            script::block(&self.examination(partition, horizon, by_index)),
            script::finish(&drop)
        );
        self.session.batch(&script).await?;
        let finding =
            self.session.value(&format!("current_setting('{FINDING}')::json"), &[]).await?;
        Ok((finding, readers))
    }

    /// Goes from the last block to the first, since that is where undelivered rows are likeliest.
    fn examination(
        &self,
        Relation { name, oid }: &Relation,
        horizon: u64,
        by_index: bool,
    ) -> String {
        let (table, written_by) = (self.observed.partitioning.oid, written_by());
        let by_index = if by_index {
            format!(
                "highest := (SELECT outbox.tx FROM {name} outbox ORDER BY 1 DESC LIMIT 1)::text::bigint;
                 IF highest >= {horizon} THEN highest := NULL; ELSE block := 0; END IF;"
            )
        } else {
            String::new()
        };
        format!(
            r#"#variable_conflict use_variable
            DECLARE highest bigint; block bigint; finding json := '"Delivered"';
            BEGIN
                LOCK TABLE {name} IN SHARE MODE NOWAIT;
                IF NOT EXISTS (SELECT FROM pg_inherits WHERE inhrelid = {oid} AND inhparent = {table}
                    AND inhrelid = {literal}::regclass AND NOT inhdetachpending)
                THEN RAISE 'it has just been detached or renamed' USING ERRCODE = '55000'; END IF;
                block := pg_relation_size({oid}::oid) / current_setting('block_size')::int;
                {by_index}
                WHILE block > 0 LOOP
                    highest := greatest(highest, (SELECT max({written_by}) FROM {name} outbox
                        WHERE outbox.ctid >= format('(%s,0)', greatest(block - {STRIDE}, 0))::tid
                            AND outbox.ctid < format('(%s,0)', block)::tid));
                    block := block - {STRIDE};
                    IF highest >= {horizon} THEN
                        finding := json_build_object('Undelivered', highest); EXIT;
                    ELSIF EXISTS (SELECT FROM pg_locks WHERE relation = {oid} AND NOT granted) THEN
                        RAISE lock_not_available;
                    ELSIF block > 0 AND clock_timestamp() > now() + interval '{EXAMINATION}' THEN
                        finding := '"TooLarge"'; EXIT;
                    END IF;
                END LOOP;
                IF finding::text = '"Delivered"' THEN {record}; END IF;
                PERFORM set_config('{FINDING}', finding::text, false);
            END"#,
            literal = escape_literal(&name.to_string()),
            record = removals::record(self.pipeline, table, "highest", Some(*oid)),
        )
    }
}
