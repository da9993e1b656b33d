//! Leader election on a Lease. Every write is a compare-and-swap, and a leader that cannot renew
//! stops before anyone may take its place. No clock is compared with another machine's.

use std::time::Duration;

use anyhow::{Result, bail};
use jiff::Timestamp;
use k8s_openapi::{api::coordination::v1::Lease, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{Api, Client, api::PostParams};
use tokio::time::{Instant, sleep, timeout};

use crate::Settings;

/// How long a Lease must stay unchanged before another replica takes it.
const EXPIRY: Duration = Duration::from_secs(15);
/// How long a leader goes on without a renewal.
const GRACE: Duration = Duration::from_secs(10);
const PERIOD: Duration = Duration::from_secs(2);
const CALL_TIMEOUT: Duration = Duration::from_secs(4);

pub struct Election {
    api: Api<Lease>,
    name: String,
    identity: String,
}

/// A version of the Lease, and when this replica first saw it.
type Sighting = Option<(Option<String>, Instant)>;

impl Election {
    pub fn new(client: &Client, settings: &Settings) -> Option<Self> {
        Some(Self {
            api: Api::namespaced(client.clone(), settings.leader_election_namespace.as_ref()?),
            name: settings.leader_election_name.clone(),
            identity: settings.identity.clone()?,
        })
    }

    /// Waits for the Lease, and runs `work` for as long as this replica holds it.
    pub async fn lead(&self, work: impl Future<Output = Result<()>>) -> Result<()> {
        tracing::info!(lease = self.name, "standing by");
        let mut renewed = self.hold().await;
        tracing::info!(lease = self.name, "leading");
        let renew = async {
            loop {
                sleep(PERIOD).await;
                match tokio::time::timeout_at(renewed + GRACE, self.hold()).await {
                    Ok(at) => renewed = at,
                    Err(_) => bail!("the Lease {} was not renewed in time", self.name),
                }
            }
        };
        tokio::select! { biased; outcome = renew => outcome, outcome = work => outcome }
    }

    /// Lets another replica take over at once.
    pub async fn resign(&self) {
        let resign = async {
            let mut lease = self.api.get(&self.name).await?;
            if holder(&lease) == Some(&self.identity) {
                lease.spec.get_or_insert_default().holder_identity = None;
                self.api.replace(&self.name, &PostParams::default(), &lease).await?;
            }
            kube::Result::<()>::Ok(())
        };
        if !matches!(timeout(CALL_TIMEOUT, resign).await, Ok(Ok(()))) {
            tracing::warn!(lease = self.name, "could not give up the Lease; it will expire");
        }
    }

    /// Tries until it has written the Lease, and gives a time from before that write.
    async fn hold(&self) -> Instant {
        let mut sighting = None;
        loop {
            let began = Instant::now();
            match timeout(CALL_TIMEOUT, self.try_hold(&mut sighting)).await {
                Ok(Ok(true)) => return began,
                Ok(Ok(false)) => {}
                Ok(Err(kube::Error::Api(status))) if status.code == 409 => {}
                Ok(Err(error)) => tracing::warn!(%error, "could not write the Lease"),
                Err(_) => tracing::warn!("the API server did not answer about the Lease"),
            }
            sleep(PERIOD).await;
        }
    }

    async fn try_hold(&self, sighting: &mut Sighting) -> kube::Result<bool> {
        let found = self.api.get_opt(&self.name).await?.unwrap_or_default();
        let version = found.metadata.resource_version.clone();
        sighting.take_if(|(seen, _)| *seen != version);
        let (_, since) = sighting.get_or_insert_with(|| (version.clone(), Instant::now()));
        let Some(mut lease) = claim(found, &self.identity, since.elapsed(), Timestamp::now())
        else {
            return Ok(false);
        };
        lease.metadata.name = Some(self.name.clone());
        match version {
            Some(_) => self.api.replace(&self.name, &PostParams::default(), &lease).await?,
            None => self.api.create(&PostParams::default(), &lease).await?,
        };
        Ok(true)
    }
}

fn holder(lease: &Lease) -> Option<&str> {
    lease.spec.as_ref()?.holder_identity.as_deref().filter(|holder| !holder.is_empty())
}

/// The Lease as `identity` may write it, unless another holds it.
fn claim(mut lease: Lease, identity: &str, unchanged: Duration, now: Timestamp) -> Option<Lease> {
    let renewing = match holder(&lease) {
        Some(holder) if holder == identity => true,
        Some(_) if unchanged < EXPIRY => return None,
        _ => false,
    };
    let spec = lease.spec.get_or_insert_default();
    if !renewing {
        spec.holder_identity = Some(identity.into());
        spec.acquire_time = Some(MicroTime(now));
        spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |n| n.saturating_add(1)));
    }
    spec.renew_time = Some(MicroTime(now));
    spec.lease_duration_seconds = EXPIRY.as_secs().try_into().ok();
    Some(lease)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lease_passes_on_only_when_it_has_stood_still() {
        let now = Timestamp::UNIX_EPOCH;
        let first = claim(Lease::default(), "a", Duration::ZERO, now).unwrap();
        assert_eq!(claim(first.clone(), "a", Duration::ZERO, now).as_ref(), Some(&first));
        assert_eq!(claim(first.clone(), "b", GRACE, now), None);
        let second = claim(first, "b", EXPIRY, now).unwrap();
        assert_eq!(holder(&second), Some("b"));
        assert_eq!(second.spec.unwrap().lease_transitions, Some(1));
    }
}
