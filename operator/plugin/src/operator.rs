//! Whether the operator that wrote a status still runs. An idle pipeline's status is never rewritten,
//! so its age says nothing; the operator's Lease does.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::coordination::v1::Lease;
use kube::Api;
use outbox_crds::status::LeaseRef;

use crate::cluster::Cluster;

/// The operator renews every 2 s, and its Lease expires after this long.
const EXPIRY: Duration = Duration::from_secs(15);
const SECOND_LOOK: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Operator {
    /// With the name of its leader.
    Running(String),
    /// With when it last renewed its Lease.
    Down(Option<Timestamp>),
    /// The user may not read its Lease.
    Hidden,
    /// With why.
    Unverified(String),
}

impl Operator {
    pub async fn probe(cluster: &Cluster, lease: Option<&LeaseRef>) -> Self {
        let Some(LeaseRef { namespace, name }) = lease else {
            return Self::Unverified("the status names no Lease".into());
        };
        let api = Api::<Lease>::namespaced(cluster.client.clone(), namespace);
        let mut earlier = None;
        loop {
            let spec = match cluster.ask(api.get_opt(name)).await {
                Ok(found) => found.and_then(|lease| lease.spec).unwrap_or_default(),
                Err(failure) if failure.code == Some(403) => return Self::Hidden,
                Err(failure) => return Self::Unverified(failure.to_string()),
            };
            let renewed = spec.renew_time.map(|time| time.0);
            let holder = spec.holder_identity.filter(|holder| !holder.is_empty());
            match judge(holder, renewed, earlier, Timestamp::now()) {
                Some(operator) => return operator,
                None => earlier = renewed,
            }
            tokio::time::sleep(SECOND_LOOK).await;
        }
    }
}

/// `None` asks for a second look: a renewal that seems old may be this machine's clock.
fn judge(
    holder: Option<String>,
    renewed: Option<Timestamp>,
    earlier: Option<Timestamp>,
    now: Timestamp,
) -> Option<Operator> {
    let (Some(holder), Some(at)) = (holder, renewed) else { return Some(Operator::Down(renewed)) };
    match earlier {
        Some(earlier) if earlier == at => Some(Operator::Down(renewed)),
        None if now.duration_since(at).unsigned_abs() > EXPIRY => None,
        _ => Some(Operator::Running(holder)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_clock_costs_a_second_look_and_no_false_alarm() {
        let at = |second| Timestamp::from_second(second).ok();
        let judge = |holder: Option<&str>, renewed, earlier| {
            judge(holder.map(String::from), at(renewed), earlier, at(1000).unwrap())
        };
        let running = Some(Operator::Running("a".into()));
        assert_eq!(judge(Some("a"), 998, None), running);
        assert_eq!(judge(None, 998, None), Some(Operator::Down(at(998))));
        assert_eq!([judge(Some("a"), 500, None), judge(Some("a"), 1500, None)], [None, None]);
        assert_eq!(judge(Some("a"), 502, at(500)), running);
        assert_eq!(judge(Some("a"), 500, at(500)), Some(Operator::Down(at(500))));
    }
}
