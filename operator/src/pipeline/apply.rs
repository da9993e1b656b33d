//! Writes the children. One is applied only if it differs from what was last applied, or someone has
//! changed it since, and never over an object of that name that is not the pipeline's.

use std::{collections::HashMap, fmt::Debug};

use k8s_openapi::{
    NamespaceResourceScope,
    api::{apps::v1::Deployment, core::v1::ConfigMap, policy::v1::PodDisruptionBudget},
};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{DeleteParams, Patch, PatchParams},
};
use outbox_crds::{
    Owner, Problem, Reason,
    manifest::revision,
    relay::{self, PIPELINE_LABEL},
};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::children::Children;

/// For each kind, a hash of what was applied and the resource version or the refusal that came of it.
#[derive(Default)]
pub struct Applied(HashMap<String, (String, Answer)>);

type Answer = Result<Option<String>, Problem>;

enum Failure {
    Refused(Problem),
    Passing(kube::Error),
}

impl Applied {
    /// With `trust`, no watch has reported a change since the last call.
    pub async fn converge(
        &mut self,
        client: &Client,
        owner: &Owner,
        children: Children,
        trust: bool,
    ) -> kube::Result<Result<(), Problem>> {
        let all = async {
            self.one::<ConfigMap>(client, owner, children.config_map, trust).await?;
            self.one::<Deployment>(client, owner, children.deployment, trust).await?;
            self.one::<PodDisruptionBudget>(client, owner, children.budget, trust).await
        };
        match all.await {
            Ok(()) => Ok(Ok(())),
            Err(Failure::Refused(problem)) => Ok(Err(problem)),
            Err(Failure::Passing(error)) => Err(error),
        }
    }

    async fn one<K>(
        &mut self,
        client: &Client,
        owner: &Owner,
        desired: Value,
        trust: bool,
    ) -> Result<(), Failure>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>
            + Clone
            + Debug
            + DeserializeOwned,
    {
        let (kind, name) = (K::kind(&()).into_owned(), relay::name(&owner.name));
        let hash = revision(&desired.to_string());
        let last = self.0.remove(&kind).filter(|(applied, _)| *applied == hash);
        let api = Api::<K>::namespaced(client.clone(), &owner.namespace);
        let answer = match last.map(|(_, answer)| answer) {
            Some(answer) if trust => answer,
            last => match api.get_metadata_opt(&name).await.map_err(Failure::Passing)? {
                Some(found) if !is_child(&found, owner) => {
                    let cause = format!("the {kind} {name} exists, and is not this pipeline's");
                    let remedy = "Delete it, or give the pipeline another name.";
                    let problem = Problem::new(Reason::RelayRejected, cause).with_remedy(remedy);
                    return Err(Failure::Refused(problem));
                }
                Some(found) if last == Some(Ok(found.resource_version())) => {
                    Ok(found.resource_version())
                }
                _ => {
                    let parameters = PatchParams::apply(crate::NAME).force();
                    let stored = api.patch(&name, &parameters, &Patch::Apply(desired)).await;
                    match stored {
                        Ok(stored) => Ok(stored.resource_version()),
                        Err(error) => Err(refusal(error, &kind, &name).map_err(Failure::Passing)?),
                    }
                }
            },
        };
        self.0.insert(kind, (hash, answer.clone()));
        answer.map(drop).map_err(Failure::Refused)
    }
}

fn refusal(error: kube::Error, kind: &str, name: &str) -> kube::Result<Problem> {
    match error {
        // Server-side apply answers an unknown field with 500.
        kube::Error::Api(status) if [400, 403, 422, 500].contains(&status.code) => {
            let cause = format!("Kubernetes refused the {kind} {name}: {}", status.message);
            Ok(Problem::new(Reason::RelayRejected, cause))
        }
        error => Err(error),
    }
}

/// The label outlasts a restore from a backup, which gives the pipeline another UID.
fn is_child(object: &impl Resource, owner: &Owner) -> bool {
    object.owner_references().iter().any(|reference| reference.uid == owner.uid)
        || object.labels().get(PIPELINE_LABEL) == Some(&relay::short_name(&owner.name))
}

/// Deletes the Deployment. The garbage collector takes the other children once the pipeline is gone.
pub async fn stop_relay(client: &Client, owner: &Owner) -> kube::Result<()> {
    let api = Api::<Deployment>::namespaced(client.clone(), &owner.namespace);
    let name = relay::name(&owner.name);
    if api.get_metadata_opt(&name).await?.is_some_and(|found| is_child(&found, owner)) {
        api.delete(&name, &DeleteParams::background()).await?;
    }
    Ok(())
}
