//! What a service account permits pipelines to do with its identity. No I/O.
//!
//! Whoever writes a pipeline chooses its hosts and audience, and need not be trusted with the account.

use std::collections::BTreeMap;

use outbox_crds::{Problem, Reason, spec::Issuer};
use outbox_identity::Hosts;

const HOSTS: &str = "outbox-operator.io/identity-hosts";
const AUDIENCES: &str = "outbox-operator.io/identity-audiences";
/// A token for one of these can be exchanged for the whole of the account's identity in a cloud.
const EXCHANGEABLE: [&str; 3] =
    ["sts.amazonaws.com", "pods.eks.amazonaws.com", "api://AzureADTokenExchange"];

pub struct Request<'a> {
    pub namespace: &'a str,
    pub account: &'a str,
    pub issuers: &'a [Issuer],
    /// Those that would be sent a token.
    pub hosts: &'a [String],
    /// `None` if they are not known.
    pub api_audiences: Option<&'a [String]>,
}

impl Request<'_> {
    /// Gives all the hosts that the account permits, if its `annotations` permit this request.
    pub fn judge(&self, annotations: &BTreeMap<String, String>) -> Result<Hosts, Problem> {
        for issuer in self.issuers {
            if let Issuer::Kubernetes { audience } = issuer {
                refuse_api_audience(audience, self.api_audiences)?;
                if EXCHANGEABLE.contains(&audience.as_str())
                    || ["aws", "azure", "google"].contains(&audience.as_str())
                {
                    return Err(never_permitted(format!("the audience {audience:?} is a cloud's")));
                }
            }
        }
        let listed = |name| annotations.get(name).map_or("", String::as_str);
        let hosts: Hosts = listed(HOSTS).parse().map_err(|why| {
            let cause = format!("in {HOSTS} of the service account {}, {why}", self.account);
            Problem::new(Reason::IdentityNotPermitted, cause).with_remedy("Correct the annotation.")
        })?;
        let audiences = Vec::from_iter(listed(AUDIENCES).split(',').map(str::trim));
        let more_hosts = self.hosts.iter().map(String::as_str).filter(|host| !hosts.covers(host));
        let more_audiences = self.issuers.iter().map(Issuer::audience);
        let more_audiences = more_audiences.filter(|audience| !audiences.contains(audience));
        let (more_hosts, more_audiences) = (distinct(more_hosts), distinct(more_audiences));
        if more_hosts.is_empty() && more_audiences.is_empty() {
            return Ok(hosts);
        }

        let Self { namespace, account, .. } = self;
        let lacking = [("host", &more_hosts), ("audience", &more_audiences)];
        let lacking = lacking
            .iter()
            .flat_map(|(kind, all)| all.iter().map(move |one| format!("the {kind} {one:?}")));
        let cause = format!(
            "the service account {account} does not permit its identity for {}",
            Vec::from_iter(lacking).join(", ")
        );
        let known_hosts = hosts.to_string();
        let annotation = |name, known: Vec<&str>, more: Vec<&str>| {
            let all = distinct(known.into_iter().chain(more)).join(",");
            format!("'{name}={}'", all.replace('\'', r"'\''"))
        };
        Err(Problem::new(Reason::IdentityNotPermitted, cause).with_remedy(format!(
            "If its owner trusts these, have them run: kubectl annotate --overwrite -n {namespace} serviceaccount {account} {} {}",
            annotation(HOSTS, known_hosts.split(',').collect(), more_hosts),
            annotation(AUDIENCES, audiences, more_audiences),
        )))
    }
}

/// Whoever is sent a token for the API server can act as the account in Kubernetes.
pub fn refuse_api_audience(
    audience: &str,
    api_audiences: Option<&[String]>,
) -> Result<(), Problem> {
    let Some(api_audiences) = api_audiences else {
        let cause = "the operator has no service account token, and so cannot tell the API server's audience";
        return Err(Problem::new(Reason::IdentityNotPermitted, cause)
            .with_remedy("Run the operator in a Pod that mounts its token."));
    };
    match api_audiences.iter().any(|known| known == audience) {
        true => Err(never_permitted(format!("the audience {audience:?} is the API server's"))),
        false => Ok(()),
    }
}

fn never_permitted(cause: String) -> Problem {
    Problem::new(Reason::IdentityNotPermitted, cause).with_remedy(
        "No account can permit it. Use an audience of the server's own, such as kafka.",
    )
}

/// In order, and with no empty item.
fn distinct<'a>(items: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    let mut kept = Vec::new();
    for item in items {
        if !item.is_empty() && !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    fn judge(issuer: Issuer, host: &str, annotations: &[(&str, &str)]) -> Result<Hosts, Problem> {
        let annotations =
            annotations.iter().map(|(name, value)| (name.to_string(), value.to_string()));
        let request = Request {
            namespace: "shop",
            account: "relay",
            issuers: &[issuer],
            hosts: &[host.into()],
            api_audiences: Some(&["https://api.test".into(), "k3s".into()]),
        };
        request.judge(&annotations.collect())
    }

    fn token_for(audience: &str) -> Issuer {
        Issuer::Kubernetes { audience: audience.into() }
    }

    #[test]
    fn both_the_host_and_the_audience_must_be_listed() {
        let both = [(HOSTS, "db.test"), (AUDIENCES, "kafka, azure\n")];
        assert!(judge(Issuer::Azure, "db.test", &both).is_ok());
        assert!(judge(token_for("kafka"), "db.test", &both).is_ok());
        for (issuer, host, annotations) in [
            (Issuer::Azure, "db.test", &both[..0]),
            (Issuer::Azure, "db.test", &both[..1]),
            (Issuer::Azure, "db.test", &both[1..]),
            (Issuer::Azure, "other.test", &both),
            (Issuer::Google, "db.test", &both),
            (token_for("vault"), "db.test", &both),
        ] {
            let refusal = judge(issuer, host, annotations).unwrap_err();
            assert_eq!(refusal.reason, Reason::IdentityNotPermitted);
        }
    }

    #[test]
    fn the_remedy_keeps_what_is_listed_and_quotes_what_the_pipeline_chose() {
        let refusal = judge(token_for("a';b"), "new.test", &[(HOSTS, "old.test")]).unwrap_err();
        let end = format!(r"relay '{HOSTS}=old.test,new.test' '{AUDIENCES}=a'\'';b'");
        assert!(refusal.remedy().ends_with(&end), "{refusal}");
    }

    #[test]
    fn no_account_can_permit_the_audience_of_the_api_server_or_of_a_cloud() {
        for audience in ["https://api.test", "k3s", "sts.amazonaws.com", "aws"] {
            let listed = [(HOSTS, "kafka.test"), (AUDIENCES, audience)];
            let refusal = judge(token_for(audience), "kafka.test", &listed).unwrap_err();
            assert!(refusal.remedy().starts_with("No account"), "{refusal}");
        }
        assert!(refuse_api_audience("kafka", None).is_err());
    }
}
