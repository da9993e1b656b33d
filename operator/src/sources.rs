//! What a pipeline's Secrets and ConfigMaps hold. Only the keys that its spec selects are kept.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{Api, Client};
use outbox_crds::{Pipeline, Problem, Reference, Secrets, Store, spec::PipelineSpec};

#[derive(Clone, Default)]
pub struct Sources {
    secrets: Secrets,
}

/// All that the operator or the relay reads. An invalid spec refers to nothing.
pub fn references(spec: &PipelineSpec) -> BTreeSet<Reference> {
    [Reference::all(spec), Reference::postgres(spec)].into_iter().flatten().flatten().collect()
}

impl Sources {
    pub async fn read(client: &Client, pipeline: &Pipeline) -> kube::Result<Self> {
        let references = Vec::from_iter(references(&pipeline.spec));
        let mut sources = Self::default();
        for of_one in references.chunk_by(|a, b| (a.store, &a.name) == (b.store, &b.name)) {
            let content = content(client, &pipeline.owner.namespace, &of_one[0]).await?;
            of_one.iter().for_each(|reference| sources.add(reference, &content));
        }
        Ok(sources)
    }

    pub fn add(&mut self, reference: &Reference, content: &BTreeMap<String, Vec<u8>>) {
        for (key, value) in content.iter().filter(|(key, _)| reference.selects(key)) {
            self.secrets.insert(reference, key, value.clone());
        }
    }

    /// Fails unless they hold what the operator needs to connect.
    pub fn for_operator(&self, spec: &PipelineSpec) -> Result<&Secrets, Problem> {
        self.secrets.require(&Reference::postgres(spec)?).map(|()| &self.secrets)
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
