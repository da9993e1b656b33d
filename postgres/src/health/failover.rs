//! `FailoverSafe`: what would a failover cost now?

use outbox_crds::{
    Pipeline, Problem, Reason,
    spec::{OnGap, Wait},
    status::{Condition, ConditionStatus, ConditionType},
};
use outbox_model::{HaltCause, Platform, Replication, Slot, Standby};
use outbox_wire::{ConnectOptions, Result, Session};
use serde::Deserialize;

use crate::{catalog::ReplicationReader, provision::Inventory, slot};

/// What one standby says of itself. The primary cannot tell whether a copy is usable.
struct Copy {
    server: String,
    slot: Option<Slot>,
    settings: Settings,
}

/// What PostgreSQL's own slot synchronization needs. `None` where the role may not see it.
#[derive(Default, Deserialize)]
struct Settings {
    sync_replication_slots: Option<String>,
    hot_standby_feedback: Option<String>,
    primary_slot_name: Option<String>,
}

pub(crate) async fn read(
    session: &Session,
    target: &ConnectOptions,
    pipeline: &Pipeline,
    seen: &Inventory,
) -> Result<Condition> {
    let mut copies = Vec::new();
    for standby in target.standbys(session).await {
        let settings = "SELECT json_object_agg(name, setting) FROM pg_settings
            WHERE name IN ('sync_replication_slots', 'hot_standby_feedback', 'primary_slot_name')";
        // One that stops answering counts as unverified.
        if let Ok((slot, settings)) =
            tokio::try_join!(slot::read(&standby, &pipeline.slot), standby.value(settings, &[]))
        {
            copies.push(Copy { server: standby.server(), slot, settings });
        }
    }
    let replication = ReplicationReader::default().read(session).await?;
    let finding = judge(pipeline, seen, &replication, &copies);
    Ok(match finding.reason {
        Reason::StandbysUnverified | Reason::PlatformUnverified => {
            Condition::new(ConditionType::FailoverSafe, ConditionStatus::Unknown, &finding)
        }
        _ => Condition::of(ConditionType::FailoverSafe, &finding),
    })
}

fn judge(
    pipeline: &Pipeline,
    seen: &Inventory,
    replication: &Replication,
    copies: &[Copy],
) -> Problem {
    let connected = replication.promotable().count();
    let progress = seen.row.as_ref().map(|row| &row.progress);
    let timeline_start = progress.and_then(|progress| progress.timeline?.start);
    let is_leftover =
        |copy: &&Copy| copy.slot.as_ref().is_some_and(|slot| slot.is_leftover(timeline_start));
    if let Some(Copy { server, .. }) = copies.iter().find(is_leftover) {
        let cause = format!(
            "the standby {server} still has the slot {} from when it was primary",
            pipeline.slot
        );
        return Problem::new(Reason::LeftoverSlot, cause);
    }
    let platform = seen.server.platform;
    if connected == 0 && !platform.is_some_and(Platform::needs_no_standby) {
        let problem = Problem::new(Reason::NoStandby, "no standby is streaming from the primary");
        return match platform {
            Some(_) => problem.with_remedy("Turn on high availability if you need it."),
            None => problem,
        };
    }

    let lacking = copies.iter().find_map(Copy::lack);
    let halts = progress.filter(|progress| progress.started).map_or_else(
        || {
            (pipeline.on_gap(seen.has_journal(pipeline)) == OnGap::Halt)
                .then_some(HaltCause::OnGapHalt)
        },
        |progress| progress.why_unsafe_to_recover(pipeline, progress.fingerprint.as_ref()?),
    );
    if let (Some(lack), Some(halts)) = (&lacking, halts) {
        let problem = Problem::new(Reason::EventsCouldBeLost, format!("{lack}, and {halts}"));
        return match pipeline.has_messages() {
            true => problem.with_remedy("Synchronize the slot to the standbys."),
            false => problem,
        };
    }
    let held_by_server = seen.slot.as_ref().is_some_and(|slot| slot.failover)
        && seen.server.synchronized_standby_slots.as_ref().is_some_and(|slots| !slots.is_empty());
    let report = seen.row.as_ref().and_then(|row| row.fresh_report());
    if let Some(detail) = report.map(|report| &report.activity.detail)
        && detail.reason == Reason::QuorumTimedOut
    {
        return Problem::new(Reason::PhantomsPossible, &detail.cause).with_remedy(detail.remedy());
    }
    let can_fall_behind = connected > 0 || platform == Some(Platform::Neon);
    if let Some(mut problem) =
        unguarded(pipeline, replication).filter(|_| can_fall_behind && !held_by_server)
    {
        problem.cause.extend(lacking.map(|lack| format!("; besides, {lack}")));
        return problem;
    }
    // The server that a service fails over to takes no connections, unless the user has named it.
    if let Some(platform) = platform.filter(|_| connected == 0 || copies.is_empty()) {
        return left_to(platform, pipeline, halts);
    }
    match lacking {
        Some(lack) => Problem::new(
            Reason::TableWouldBeReread,
            format!("after a failover the table would be read again, because {lack}"),
        ),
        None if copies.len() < connected => Problem::new(
            Reason::StandbysUnverified,
            format!("{} of {connected} standbys could be asked for the slot's copy", copies.len()),
        ),
        None if !held_by_server && seen.server.synchronized_standby_slots.is_some() => {
            Problem::new(
                Reason::SlotCopiesReady,
                "every standby has a usable copy of the slot, but without synchronized_standby_slots \
                 a failover can still open a gap",
            )
        }
        None => Problem::new(Reason::SlotCopiesReady, Reason::SlotCopiesReady.meaning()),
    }
}

/// `halts` is why the table could not stand in for a lost slot.
fn left_to(platform: Platform, pipeline: &Pipeline, halts: Option<HaltCause>) -> Problem {
    let unseen = format!(
        "{platform} looks after failover, and SQL shows neither whether that is on nor whether the slot would survive"
    );
    let Some(halts) = halts else {
        let cause = format!("{unseen}; without the slot, the table would be read again");
        return Problem::new(Reason::PlatformFailsOver, cause);
    };
    let cause = format!("{unseen}; without the slot the pipeline would halt, because {halts}");
    let problem = Problem::new(Reason::PlatformUnverified, cause);
    match pipeline.has_messages() {
        true => problem.with_remedy("Try a failover, to see that the slot survives it."),
        false => problem,
    }
}

/// Why the relay would send an event that no standby has, even with every standby connected.
fn unguarded(pipeline: &Pipeline, replication: &Replication) -> Option<Problem> {
    let problem = |cause, remedy| Problem::new(Reason::PhantomsPossible, cause).with_remedy(remedy);
    if pipeline.quorum() > 0 {
        return None;
    } else if pipeline.spec.postgres.standbys.wait == Wait::Never {
        let cause = "postgres.standbys.wait is Never, so events are sent before a standby has them";
        return Some(problem(cause, "Set it to Auto."));
    }
    replication.hidden().or_else(|| match &replication.synchronous {
        Some(synchronous) => {
            let others = replication.candidates(synchronous).into_iter();
            let others = others.filter(|it| !it.is_promotable && it.name != Standby::NEON_STORAGE);
            (others.count() >= synchronous.count).then(|| problem(
                "WAL archivers or logical consumers are enough to satisfy synchronous_standby_names",
                "Set postgres.standbys.quorum.",
            ))
        }
        None if replication.promotable().next().is_none() => None,
        None => replication.promotable().all(|standby| standby.is_catching_up).then(|| {
            problem("no standby has caught up yet", "Events wait for a standby once it has.")
        }),
    })
}

impl Copy {
    /// Why this standby could not carry the slot on.
    fn lack(&self) -> Option<String> {
        let Settings { sync_replication_slots, hot_standby_feedback, primary_slot_name } =
            &self.settings;
        let is = |setting: &Option<String>, value| setting.as_deref() == Some(value);
        let why = match &self.slot {
            Some(slot) if slot.invalidated.is_some() => "its copy was invalidated",
            Some(slot) if slot.temporary => "its copy is still being synchronized",
            Some(slot) if slot.synced && is(sync_replication_slots, "off") => {
                "its copy is not kept up; it needs sync_replication_slots = on"
            }
            Some(_) if is(hot_standby_feedback, "off") => "it needs hot_standby_feedback = on",
            Some(_) => return None,
            None if sync_replication_slots.is_none() => {
                "before PostgreSQL 17 it takes Patroni's permanent slots or pg_failover_slots to copy one"
            }
            None if is(sync_replication_slots, "off") => "it needs sync_replication_slots = on",
            None if is(hot_standby_feedback, "off") => "it needs hot_standby_feedback = on",
            None if is(primary_slot_name, "") => "it needs primary_slot_name",
            None => "it has not synchronized yet, or needs dbname in primary_conninfo",
        };
        Some(format!("the standby {} has no usable copy of the slot ({why})", self.server))
    }
}
