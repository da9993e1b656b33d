//! The options of `outbox-operator run`.

use std::{collections::BTreeSet, net::SocketAddr};

use clap::{Args, builder::NonEmptyStringValueParser as NonEmpty};
use outbox_crds::status::LeaseRef;

#[derive(Args, Clone, Debug)]
pub struct Settings {
    #[command(flatten)]
    pub(crate) image: Image,
    /// Serves only this namespace. Repeat it for several. Unset: all.
    #[arg(long = "namespace", value_name = "NAME", value_parser = NonEmpty::new())]
    namespaces: Vec<String>,
    /// Where to serve /healthz, /readyz and /metrics. [::]:8080 is every address, of IPv4 too.
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1:8080")]
    pub(crate) listen: SocketAddr,
    /// Where the replicas keep their Lease. Unset: no election, so run only one.
    #[arg(long, value_name = "NAME", requires = "identity")]
    pub(crate) leader_election_namespace: Option<String>,
    /// The name of that Lease.
    #[arg(long, value_name = "NAME", default_value = crate::NAME)]
    pub(crate) leader_election_name: String,
    /// This replica's name in the Lease and in Events. No two may share one.
    #[arg(long, value_name = "NAME", env = "POD_NAME", value_parser = NonEmpty::new())]
    pub(crate) identity: Option<String>,
}

/// The one image that the operator ever starts.
#[derive(Args, Clone, Debug)]
pub(crate) struct Image {
    /// The image that holds outbox-relay.
    #[arg(long = "relay-image", value_name = "IMAGE", value_parser = NonEmpty::new())]
    pub name: String,
    /// Its pull policy.
    #[arg(
        long = "relay-image-pull-policy",
        value_name = "POLICY",
        default_value = "IfNotPresent",
        value_parser = ["Always", "IfNotPresent", "Never"]
    )]
    pub pull_policy: String,
    /// A Secret to pull it with, in each pipeline's namespace. Repeat it for several.
    #[arg(long = "relay-image-pull-secret", value_name = "NAME")]
    pub pull_secrets: Vec<String>,
}

impl Settings {
    pub(crate) fn lease(&self) -> Option<LeaseRef> {
        let namespace = self.leader_election_namespace.clone()?;
        Some(LeaseRef { namespace, name: self.leader_election_name.clone() })
    }

    /// The namespaces to watch, where `None` is all of them.
    pub(crate) fn scopes(&self) -> BTreeSet<Option<&str>> {
        let listed = self.namespaces.iter().map(|name| Some(name.as_str()));
        listed.chain(self.namespaces.is_empty().then_some(None)).collect()
    }
}
