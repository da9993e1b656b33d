//! The identity of a pipeline's service account: whether the pipeline may use it, and the operator's own use of it.

mod permit;
mod token_request;

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, PoisonError, Weak},
};

use k8s_openapi::api::core::v1::{Pod, ServiceAccount};
use kube::{Api, Client, Config, ResourceExt};
use outbox_crds::{
    Pipeline, Problem, Reason, Secrets,
    spec::{Issuer, PipelineSpec, PostgresSpec},
};
use outbox_identity::{Account, Delegation, Hosts, Origin, broker_hosts};
use outbox_wire::{Access, ConnectOptions};

use self::token_request::OwnClaims;
use crate::pipeline::children::Grant;

/// A service account that permits what a pipeline asks of it.
#[derive(Clone)]
pub struct Permitted {
    /// All that it lists. The relay holds to them too, since a Secret can change its hosts.
    pub hosts: Hosts,
    /// Those that were asked for, and no others.
    pub issuers: Vec<Issuer>,
    pub account: Arc<Account>,
}

/// A service account's UID and annotations, and what the operator needs of it.
type Version = (Option<String>, BTreeMap<String, String>, Vec<Issuer>);

pub struct Identities {
    client: Client,
    own: OwnClaims,
    /// Pipelines and tasks share an account's credentials for as long as it does not change.
    in_use: Mutex<HashMap<Version, Weak<Account>>>,
}

impl Identities {
    pub fn new(client: &Client, config: &Config) -> Self {
        Self { client: client.clone(), own: OwnClaims::read(config), in_use: Mutex::default() }
    }

    /// `None`, at no cost, for a pipeline with no `identity`.
    pub async fn read(
        &self,
        pipeline: &Pipeline,
        secrets: &Secrets,
    ) -> kube::Result<Option<Result<Permitted, Problem>>> {
        // An invalid spec is reported as that, and gets no token.
        let issuers = pipeline.spec.issuers().unwrap_or_default();
        if issuers.is_empty() {
            return Ok(None);
        }
        let name = pipeline.spec.relay.service_account_name.as_deref();
        let found = self.service_account(&pipeline.owner.namespace, name).await?;
        Ok(Some(found.and_then(|found| self.judge(pipeline, secrets, &issuers, &found))))
    }

    /// Why a relay's Pod may no longer have the identity that it was started with, whatever the spec says now.
    pub async fn refusal_of(&self, pod: &Pod) -> kube::Result<Option<Problem>> {
        let Some(Grant { account, issuers, hosts }) = Grant::of(pod) else { return Ok(None) };
        let namespace = &pod.namespace().unwrap_or_default();
        let found = self.service_account(namespace, Some(&account)).await?;
        let api_audiences = self.own.api_audiences.as_deref();
        let request = permit::Request {
            namespace,
            account: &account,
            issuers: &issuers,
            hosts: &hosts,
            api_audiences,
        };
        Ok(found.and_then(|found| request.judge(found.annotations())).err())
    }

    async fn service_account(
        &self,
        namespace: &str,
        name: Option<&str>,
    ) -> kube::Result<Result<ServiceAccount, Problem>> {
        let name = name.unwrap_or_default();
        if !is_object_name(name) {
            let why = "with identity, it must name the service account whose identity that is";
            return Ok(Err(Problem::invalid("relay.serviceAccountName", why)));
        }
        let api = Api::<ServiceAccount>::namespaced(self.client.clone(), namespace);
        Ok(match api.get_opt(name).await {
            Err(kube::Error::Api(status)) if status.code == 403 => Err(Problem::new(
                Reason::IdentityNotPermitted,
                format!("the operator may not read the service account {name}"),
            )
            .with_remedy("Grant it get on serviceaccounts, as the chart's role does.")),
            found => found?.ok_or_else(|| {
                Problem::new(Reason::IdentityMissing, format!("there is no service account {name}"))
            }),
        })
    }

    fn judge(
        &self,
        pipeline: &Pipeline,
        secrets: &Secrets,
        issuers: &[Issuer],
        found: &ServiceAccount,
    ) -> Result<Permitted, Problem> {
        let (namespace, name) = (&pipeline.owner.namespace, &found.name_any());
        let request = permit::Request {
            namespace,
            account: name,
            issuers,
            hosts: &recipients(&pipeline.spec, secrets),
            api_audiences: self.own.api_audiences.as_deref(),
        };
        let hosts = request.judge(found.annotations())?;

        let mut in_use = self.in_use.lock().unwrap_or_else(PoisonError::into_inner);
        in_use.retain(|_, account| account.strong_count() > 0);
        let known = in_use
            .entry((found.uid(), found.annotations().clone(), own_issuers(&pipeline.spec.postgres)))
            .or_default();
        let account = known.upgrade().unwrap_or_else(|| {
            let delegation = Delegation {
                annotations: found.annotations().clone(),
                request_token: token_request::requester(&self.client, &self.own, namespace, name),
            };
            Arc::new(Account::new(Origin::Delegated(delegation), Some(hosts.clone())))
        });
        *known = Arc::downgrade(&account);
        Ok(Permitted { hosts, issuers: issuers.into(), account })
    }
}

/// Those whose tokens the operator needs in order to connect.
pub fn own_issuers(spec: &PostgresSpec) -> Vec<Issuer> {
    let of_relay = spec.issuer().ok().flatten().filter(|_| !spec.is_owner_enough());
    of_relay.into_iter().chain(spec.owner_issuer().ok().flatten()).collect()
}

/// The hosts that would be sent a token, as far as they can be read. [`Account`] checks each again before any is.
fn recipients(spec: &PipelineSpec, secrets: &Secrets) -> Vec<String> {
    let mut hosts = Vec::new();
    let postgres = &spec.postgres;
    if (postgres.identity.is_some() || matches!(postgres.owner_issuer(), Ok(Some(_))))
        && let Ok(target) = ConnectOptions::new(postgres, secrets, Access::Restricted, crate::NAME)
    {
        hosts.extend(target.host_names().into_iter().map(String::from));
    }
    if let (Ok(Some(_)), Ok(servers)) =
        (spec.kafka.issuer(), secrets.value(&spec.kafka.bootstrap_servers))
    {
        hosts.extend(broker_hosts(servers.expose()).into_iter().flatten().map(String::from));
    }
    hosts
}

/// Any other text would not be one segment of a URL's path.
pub fn is_object_name(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-.".contains(&b))
}
