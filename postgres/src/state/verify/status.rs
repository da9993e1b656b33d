//! The conditions `Verified` and `TopicsIntact`, from what the relay has stored.

use jiff::{SignedDuration, Timestamp};
use outbox_crds::{
    Pipeline, Problem, Reason,
    status::{Condition, ConditionStatus, ConditionType},
};
use outbox_model::verify::{Loss, Verdict};
use outbox_wire::{Result, Session};

use super::{Presence, findings};
use crate::stats::VerifyStats;

/// A topic may have been deleted for good, so its loss is shown no longer than this.
const LOSS_SHOWN: &str = "7 days";
/// How long a round may take beyond its period.
const GRACE: SignedDuration = SignedDuration::from_hours(1);

pub(crate) async fn read(
    session: &Session,
    pipeline: &Pipeline,
    presence: &Presence,
    now: Timestamp,
) -> Result<(Vec<Condition>, Option<VerifyStats>)> {
    let (mut conditions, trouble) = (Vec::new(), presence.problem(&pipeline.state_schema));
    let is_usable = trouble.is_none();
    if is_usable {
        let newest = format!(
            "SELECT loss FROM {}.topics WHERE slot = $1 AND (loss ->> 'noticed_at')::timestamptz > now() - interval '{LOSS_SHOWN}'
             ORDER BY (loss ->> 'noticed_at')::timestamptz DESC LIMIT 1",
            pipeline.state_schema
        );
        let loss: Option<Loss> = session.value(&newest, &[&pipeline.slot.as_str()]).await?;
        conditions
            .extend(loss.map(|loss| Condition::of(ConditionType::TopicsIntact, &loss.problem)));
    }
    let Some(every) = pipeline.spec.delivery.verify_every else { return Ok((conditions, None)) };
    let verdict = match is_usable {
        true => findings::read_verdict(session, pipeline).await?,
        false => Verdict { last: None, trouble },
    };
    let every = SignedDuration::try_from(every.get()).unwrap_or(SignedDuration::MAX);
    conditions.push(verified(&verdict, every, now));
    let stats = verdict.last.map(|round| VerifyStats {
        until: round.to,
        standing: round.standing.cast_signed(),
        unjudged: round.unjudged.cast_signed(),
    });
    Ok((conditions, stats))
}

fn verified(verdict: &Verdict, every: SignedDuration, now: Timestamp) -> Condition {
    let unknown = |problem: &Problem| {
        Condition::new(ConditionType::Verified, ConditionStatus::Unknown, problem)
    };
    match (&verdict.last, &verdict.trouble) {
        (Some(round), _) if round.standing > 0 => {
            Condition::of(ConditionType::Verified, &round.finding)
        }
        (_, Some(trouble)) => unknown(trouble),
        (None, _) => unknown(&Problem::new(Reason::NotVerified, "no round has ended yet")),
        (Some(round), _) if now.duration_since(round.to) > every.saturating_add(GRACE) => {
            let cause = format!("no round has ended since the one up to {:.0}", round.to);
            unknown(&Problem::new(Reason::NotVerified, cause))
        }
        (Some(round), _) if !round.finding.reason.is_good() => unknown(&round.finding),
        (Some(round), _) => Condition::of(ConditionType::Verified, &round.finding),
    }
}

#[cfg(test)]
mod tests {
    use outbox_model::verify::Round;

    use super::*;

    #[test]
    fn only_a_recent_round_that_judged_everything_is_true_and_a_finding_outlasts_trouble() {
        use {ConditionStatus::*, Reason::*};
        let status = |reason, hours_ago, trouble: Option<Reason>| {
            let (to, standing) = (Timestamp::UNIX_EPOCH, u64::from(reason == EventsDiffer));
            let finding = Problem::new(reason, "");
            let last = Some(Round { finding, to, next_from: to, standing, unjudged: 0 });
            let verdict = Verdict { last, trouble: trouble.map(|reason| Problem::new(reason, "")) };
            let found = verified(&verdict, GRACE, to + SignedDuration::from_hours(hours_ago));
            (found.status, found.reason)
        };
        assert_eq!(status(EventsMatch, 1, None), (True, EventsMatch));
        assert_eq!(status(EventsMatch, 3, None), (Unknown, NotVerified));
        assert_eq!(status(EventsMatch, 1, Some(KafkaDenied)), (Unknown, KafkaDenied));
        assert_eq!(status(EventsUnknowable, 1, None), (Unknown, EventsUnknowable));
        assert_eq!(status(EventsDiffer, 3, Some(KafkaDenied)), (False, EventsDiffer));
    }
}
