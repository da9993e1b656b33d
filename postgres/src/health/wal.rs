//! `WalHealthy`: could the slot fill the disk, or be taken away?

use outbox_crds::{
    Problem, Reason,
    status::{Condition, ConditionType},
};
use outbox_model::{Lsn, Slot, Writer};
use outbox_wire::{Result, Session};

use crate::catalog::{self, Server, awaited_standbys};

const PILE_BYTES: i64 = 10 << 30;

pub(crate) async fn read(
    session: &Session,
    server: &Server,
    slot: Option<&Slot>,
) -> Result<Condition> {
    let mut finding = judge(server, slot);
    if let (Some(slot), Reason::WalNearLimit | Reason::WalPilingUp) = (slot, finding.reason) {
        let awaited =
            if slot.failover { awaited_standbys(session, Lsn(0)).await? } else { Vec::new() };
        let holder = holder(slot, &awaited, catalog::oldest_writer(session).await?);
        finding.cause = format!("{}, held back by {holder}", finding.cause);
    }
    Ok(Condition::of(ConditionType::WalHealthy, &finding))
}

/// Messages give thresholds and not the present size, so that status does not change with every write.
fn judge(server: &Server, slot: Option<&Slot>) -> Problem {
    let Some(slot) = slot else {
        return Problem::new(Reason::NoSlot, Reason::NoSlot.meaning());
    };
    if let Some(why) = &slot.invalidated {
        return Problem::new(Reason::SlotLost, format!("PostgreSQL invalidated the slot ({why})"));
    }
    let cap =
        server.wal_cap_bytes.map(|cap| (cap, format!("max_slot_wal_keep_size ({} MB)", cap >> 20)));
    let idle = slot.idle_seconds.zip(server.slot_idle_limit_seconds);
    let (reason, cause) = match (cap, idle) {
        (Some((bytes, cap)), _) if slot.retained_bytes > bytes / 2 => {
            (Reason::WalNearLimit, format!("the slot keeps more than half of {cap}"))
        }
        (_, Some((idle, limit))) if idle > limit / 2 => (
            Reason::SlotIdle,
            format!(
                "the slot has been idle for more than half of idle_replication_slot_timeout ({limit} s)"
            ),
        ),
        _ if slot.retained_bytes > PILE_BYTES => {
            (Reason::WalPilingUp, "the slot keeps more than 10 GiB of WAL".into())
        }
        _ if let Some(warning) = server.last_slot_taken(Some(slot)) => return warning,
        (None, _) if let Some(platform) = server.platform.filter(|it| !it.offers_wal_cap()) => (
            Reason::WalCapUnavailable,
            format!(
                "the slot keeps less than 10 GiB of WAL, and {platform} does not let you set max_slot_wal_keep_size"
            ),
        ),
        (None, _) => (Reason::WalUncapped, Reason::WalUncapped.meaning().into()),
        (Some((_, cap)), _) => {
            (Reason::WalWithinLimits, format!("the slot keeps less than half of {cap}"))
        }
    };
    Problem::new(reason, cause)
}

fn holder(slot: &Slot, awaited: &[String], writer: Option<Writer>) -> String {
    let mostly_confirmed = slot.unconfirmed_bytes < slot.retained_bytes / 2;
    match (awaited, writer) {
        ([_, ..], _) => format!("the absent standbys {awaited:?} of synchronized_standby_slots"),
        (_, Some(writer)) if mostly_confirmed => writer.to_string(),
        (_, None) if mostly_confirmed => "a transaction that has just ended".into(),
        _ if slot.active_pid.is_none() => "the relay, which is not streaming".into(),
        _ => "the relay, which is behind".into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn warns_well_before_a_limit_and_when_there_is_none() {
        let reason = |wal_cap_bytes, retained_bytes, idle_seconds| {
            let server = Server {
                wal_cap_bytes,
                slot_idle_limit_seconds: Some(60),
                free_slots: 1,
                free_senders: 2,
                ..Server::default()
            };
            judge(&server, Some(&Slot { retained_bytes, idle_seconds, ..Slot::default() })).reason
        };
        assert_eq!(reason(Some(100), 50, Some(30)), Reason::WalWithinLimits);
        assert_eq!(reason(Some(100), 51, None), Reason::WalNearLimit);
        assert_eq!(reason(Some(100), 0, Some(31)), Reason::SlotIdle);
        assert_eq!(reason(None, PILE_BYTES, None), Reason::WalUncapped);
        assert_eq!(reason(None, PILE_BYTES + 1, None), Reason::WalPilingUp);
    }
}
