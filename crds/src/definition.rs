//! The CustomResourceDefinitions, generated from the types.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{
    CustomResourceDefinition, JSON,
};
use kube::CustomResourceExt;

use crate::{OutboxPipeline, OutboxTask, status::unobserved};

pub fn all() -> [CustomResourceDefinition; 2] {
    [OutboxPipeline::crd(), OutboxTask::crd()].map(|mut crd| {
        // A default inside `status` applies only if `status` itself has one.
        let statuses = crd.spec.versions.iter_mut().filter_map(|version| {
            version
                .schema
                .as_mut()?
                .open_api_v3_schema
                .as_mut()?
                .properties
                .as_mut()?
                .get_mut("status")
        });
        for status in statuses {
            status.default = Some(JSON(serde_json::json!({"observedGeneration": unobserved()})));
        }
        crd
    })
}
