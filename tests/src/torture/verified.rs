//! The product's own `verify` at the end of a run, which must agree with the ledger.

use std::collections::{BTreeMap, HashSet};

use anyhow::{Context, Result, ensure};
use tokio_postgres::Client;

use super::rig::Rig;
use crate::{Record, Relay, Report};

pub(super) struct Verified {
    output: String,
    has_passed: bool,
    matched: usize,
    /// The ids in the table of findings, sorted, by kind.
    findings: BTreeMap<String, Vec<String>>,
}

impl Verified {
    /// A relay must be running.
    pub async fn run(rig: &Rig, client: &Client) -> Result<Self> {
        let finished =
            Relay::task(&rig.manifests[0], &["verify", "--from=1970-01-01T00:00:00Z"]).await?;
        rig.note(format!("verify says:\n{}", finished.stdout.trim_end()));
        let matched = finished
            .stdout
            .lines()
            .find_map(|line| line.trim().strip_prefix("matched")?.trim().parse().ok());
        let matched = matched.with_context(|| format!("verify gave no counts: {finished:?}"))?;
        let ids = "SELECT kind, array_agg(coalesce(event_id, '') ORDER BY event_id COLLATE \"C\")
            FROM outbox_operator.findings GROUP BY kind";
        let findings =
            client.query(ids, &[]).await?.iter().map(|row| (row.get(0), row.get(1))).collect();
        Ok(Self {
            has_passed: finished.status.success(),
            output: finished.stdout,
            matched,
            findings,
        })
    }

    /// Gives how many events it matched. The ledger outlasts the rows, so `verify` knows less: an event whose row was
    /// removed is to it a record with no row.
    pub fn agrees_with(&self, report: &Report, records: &[Record], parked: usize) -> Result<usize> {
        let of = |kind: &str| self.findings.get(kind).map_or(&[][..], Vec::as_slice);
        let rowless = ["phantom", "no row", "unknowable"].into_iter().flat_map(of);
        let rowless = HashSet::<_>::from_iter(rowless.map(String::as_str));
        let with_rows = |ids: &[String]| {
            let mut ids =
                Vec::from_iter(ids.iter().filter(|id| !rowless.contains(id.as_str())).cloned());
            ids.sort();
            ids
        };
        let delivered =
            HashSet::<_>::from_iter(records.iter().filter_map(|record| record.header("id")));
        for (holds, what) in [
            (of("missing") == with_rows(&report.missing), "the missing events"),
            (of("altered") == with_rows(&report.altered), "the altered events"),
            (of("repeated") == with_rows(&report.repeated), "the repeats"),
            (of("parked").len() <= parked, "the parked events"),
            (of("not due").is_empty() && of("withheld").is_empty(), "which events are due"),
            (with_rows(&report.phantom).is_empty(), "a phantom, which it passed"),
            (
                of("phantom").iter().all(|id| report.phantom.contains(id)),
                "a phantom, which committed",
            ),
            (rowless.is_subset(&delivered), "a row that it could not judge"),
            (
                self.matched + rowless.len() + of("altered").len() == delivered.len(),
                "the number of events",
            ),
            (
                self.has_passed
                    == ["missing", "altered", "phantom"].iter().all(|it| of(it).is_empty()),
                "its verdict",
            ),
        ] {
            ensure!(holds, "verify and the checker differ on {what}:\n{}{report:?}", self.output);
        }
        Ok(self.matched)
    }
}
