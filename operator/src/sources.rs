//! What a pipeline's Secrets and ConfigMaps hold, and what its service account permits. Only the keys that its
//! spec selects are kept.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, Client};
use outbox_crds::{Pipeline, Problem, Reason, Reference, Secrets, Store, spec::PipelineSpec};
use outbox_wire::{Access, ConnectOptions};

use crate::{
    Operator,
    identity::{Permitted, own_issuers},
};

#[derive(Clone, Default)]
pub struct Sources {
    secrets: Secrets,
    /// `None` unless the pipeline has an `identity`.
    pub identity: Option<Result<Permitted, Problem>>,
}

/// All that the operator or the relay reads. An invalid spec refers to nothing.
pub fn references(spec: &PipelineSpec) -> BTreeSet<Reference> {
    [Reference::all(spec), Reference::postgres(spec)].into_iter().flatten().flatten().collect()
}

impl Sources {
    pub async fn read(operator: &Operator, pipeline: &Pipeline) -> kube::Result<Self> {
        let references = Vec::from_iter(references(&pipeline.spec));
        let mut sources = Self::default();
        for of_one in references.chunk_by(|a, b| (a.store, &a.name) == (b.store, &b.name)) {
            let content = content(&operator.client, &pipeline.owner.namespace, &of_one[0]).await?;
            of_one.iter().for_each(|reference| sources.add(reference, &content));
        }
        sources.identity = operator.identities.read(pipeline, &sources.secrets).await?;
        Ok(sources)
    }

    pub fn add(&mut self, reference: &Reference, content: &BTreeMap<String, Vec<u8>>) {
        for (key, value) in content.iter().filter(|(key, _)| reference.selects(key)) {
            self.secrets.insert(reference, key, value.clone());
        }
    }

    /// Fails unless they hold what the operator needs to connect.
    pub fn require_for_operator(&self, spec: &PipelineSpec) -> Result<(), Problem> {
        self.secrets.require(&Reference::postgres(spec)?)?;
        self.refusal().filter(|_| !own_issuers(&spec.postgres).is_empty()).map_or(Ok(()), Err)
    }

    /// How the operator connects.
    pub fn connect_options(&self, spec: &PipelineSpec) -> Result<ConnectOptions, Problem> {
        self.require_for_operator(spec)?;
        let (postgres, needed) = (&spec.postgres, own_issuers(&spec.postgres));
        let target = ConnectOptions::new(postgres, &self.secrets, Access::Restricted, crate::NAME)?;
        if needed.is_empty() {
            return Ok(if postgres.is_owner_enough() { target.owner_alone() } else { target });
        }
        spec.issuers()?;
        // In a deletion these sources may be older than the spec.
        match self.permitted().filter(|it| needed.iter().all(|one| it.issuers.contains(one))) {
            Some(permitted) => target.with_account(postgres, &permitted.account),
            None => Err(Problem::new(
                Reason::IdentityMissing,
                "no service account has permitted this identity",
            )),
        }
    }

    pub fn permitted(&self) -> Option<&Permitted> {
        self.identity.as_ref()?.as_ref().ok()
    }

    /// Why the pipeline may not have the identity that it asks for.
    pub fn refusal(&self) -> Option<Problem> {
        self.identity.as_ref()?.as_ref().err().cloned()
    }

    /// Fails unless they hold what the relay needs.
    pub fn require_for_relay(&self, spec: &PipelineSpec) -> Result<(), Problem> {
        self.secrets.require(&Reference::all(spec)?)
    }

    /// See [`Secrets::certificates`].
    pub fn certificates(&self, reference: &Reference) -> String {
        self.secrets.certificates(reference)
    }
}

/// An object that does not exist has no keys.
async fn content(
    client: &Client,
    namespace: &str,
    Reference { store, name, .. }: &Reference,
) -> kube::Result<BTreeMap<String, Vec<u8>>> {
    let (text, binary) = match store {
        Store::Secret => {
            let api = Api::<Secret>::namespaced(client.clone(), namespace);
            (None, api.get_opt(name).await?.unwrap_or_default().data)
        }
        Store::ConfigMap => {
            let api = Api::<ConfigMap>::namespaced(client.clone(), namespace);
            let found = api.get_opt(name).await?.unwrap_or_default();
            (found.data, found.binary_data)
        }
    };
    let text = text.into_iter().flatten().map(|(key, text)| (key, text.into_bytes()));
    Ok(text.chain(binary.into_iter().flatten().map(|(key, bytes)| (key, bytes.0))).collect())
}
