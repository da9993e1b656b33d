//! Sends the events that the findings ask for, in the order of a replay. A crash repeats one page at most.

use std::{collections::HashMap, time::Duration};

use outbox_crds::Problem;
use outbox_model::{Table, verify::RowStamp};
use outbox_wire::{Error, Frame};

use super::{
    Verifier,
    rows::{self, EventMapper},
};
use crate::{
    ScanSizes,
    backoff::Backoff,
    kafka::KafkaSink,
    leader::Leader,
    ports::{Clock, Environment, Store, TableReader, VerifyStore},
    scan::{self, PageSender, Scan},
    status::events,
};

const PAGE_ROWS: usize = 1000;

pub async fn run<E: Environment>(verifier: &mut Verifier<'_, '_, E>) -> Result<(), Problem> {
    let Leader { relay, session, store, .. } = *verifier.leader;
    let (mut reader, mut sink) = (store.reader().await?, relay.sink(&session.secrets)?);
    // The findings say which were sent before, so those are counted again.
    verifier.progress.tally.repaired = 0;
    for table in &verifier.tables().await?.wanted {
        let before = verifier.progress.tally.repaired;
        while let Err(error) = repair_table(verifier, table, &mut reader, &mut sink).await {
            if !scan::is_table_changed(&error) {
                return Err(error.into());
            }
            rows::require_name(verifier.leader, table).await?;
            verifier.progress.tally.repaired = before;
        }
    }
    verifier.store().await
}

async fn repair_table<E: Environment>(
    verifier: &mut Verifier<'_, '_, E>,
    table: &Table,
    reader: &mut impl TableReader,
    sink: &mut KafkaSink<'_, E>,
) -> Result<(), Error> {
    let (Leader { pipeline, clock, store, .. }, range) = (verifier.leader, verifier.range());
    let sizes = ScanSizes { page_rows: PAGE_ROWS.min(E::SCAN_SIZES.page_rows), ..E::SCAN_SIZES };
    let mut scan = Scan::open(reader, table, rows::selection(range.as_ref()), None, sizes).await?;
    while scan.survey(reader).await? {}
    let mut mapper = EventMapper::new(&pipeline.spec.record, table)?;
    let mut sender = PageSender::new(pipeline, table, Some("repair"))?;
    sink.parts().0.rewind();
    while let Some(page) = scan.next_page(reader, clock.now()).await? {
        let digest =
            |row: &Frame| mapper.map(row, RowStamp::default(), |event| event.digest.stored());
        let digests = Vec::from_iter(page.rows.iter().map(digest));
        let mut wanted = HashMap::<_, _>::from_iter(store.repairs(verifier.task, &digests).await?);
        let sent_before = wanted.values().filter(|is_sent| **is_sent).count();
        let rows = digests
            .into_iter()
            .zip(page.rows)
            .filter(|(digest, _)| wanted.remove(digest) == Some(false));
        let (mut digests, rows): (Vec<_>, Vec<_>) = rows.unzip();
        verifier.progress.tally.repaired += sent_before as u64;
        if rows.is_empty() {
            continue;
        }
        let bad = send(verifier, &rows, &mut sender, sink).await?;
        let mut index = 0..;
        digests.retain(|_| index.next().is_some_and(|index| !bad.contains(&index)));
        store.mark_repaired(verifier.task, &digests).await?;
        let tally = &mut verifier.progress.tally;
        tally.repaired += digests.len() as u64;
        let message = format!("{} of {} sent again.", tally.repaired, events(tally.to_repair));
        verifier.say(&message).await?;
    }
    Ok(())
}

/// Gives the indexes of the rows that are bad events.
async fn send<E: Environment>(
    verifier: &Verifier<'_, '_, E>,
    rows: &[Frame],
    sender: &mut PageSender,
    sink: &mut KafkaSink<'_, E>,
) -> Result<Vec<usize>, Problem> {
    let (clock, mut backoff, mut bad) = (verifier.leader.clock, Backoff::default(), Vec::new());
    loop {
        match sender.send(sink, clock, rows).await {
            Ok(None) => return Ok(bad),
            Ok(Some(letter)) => {
                tracing::warn!("a repair passes over a bad event: {}", letter.reason);
                bad.extend(sender.bad_row());
                sender.pass();
            }
            Err(problem) if problem.reason.stalls() => return Err(problem),
            Err(problem) => {
                verifier.say(&problem.to_string()).await?;
                backoff.wait(clock, Duration::from_secs(5)).await;
            }
        }
    }
}
