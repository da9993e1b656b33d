//! Kubernetes Events, each of which is also a line of the log.
//!
//! kube's recorder is not used: it drops the message of an Event whose reason it has seen lately.

use jiff::Timestamp;
use k8s_openapi::{api::events::v1::Event, apimachinery::pkg::apis::meta::v1::MicroTime};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{ObjectMeta, PostParams},
};
use outbox_crds::{Problem, Reason, status::Condition};

use crate::{NAME, conditions::cut, reconcile::full_name};

const MAX_NOTE_BYTES: usize = 1024;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Notice {
    pub reason: Reason,
    pub message: String,
}

impl Notice {
    fn is_warning(&self) -> bool {
        use Reason::{
            Deleting, Detached, Detaching, RollingOut, Starting, TaskPending, TaskRunning,
        };
        let routine =
            [Starting, RollingOut, Deleting, Detaching, Detached, TaskPending, TaskRunning];
        !self.reason.is_good() && !routine.contains(&self.reason)
    }
}

impl From<Problem> for Notice {
    fn from(problem: Problem) -> Self {
        Self { reason: problem.reason, message: problem.message() }
    }
}

impl From<&Condition> for Notice {
    fn from(condition: &Condition) -> Self {
        Self { reason: condition.reason, message: condition.message.clone() }
    }
}

pub struct Events {
    client: Client,
    instance: String,
}

impl Events {
    pub fn new(client: &Client, identity: &Option<String>) -> Self {
        Self { client: client.clone(), instance: identity.as_deref().unwrap_or(NAME).into() }
    }

    /// A failure is only logged, since a namespace that is being deleted takes no Events.
    pub async fn publish<K: Resource<DynamicType = ()>>(&self, about: &K, notice: Notice) {
        let (kind, name, reason) = (K::kind(&()), full_name(about.meta()), notice.reason);
        let severity = if notice.is_warning() {
            tracing::warn!(%kind, name, %reason, "{}", notice.message);
            "Warning"
        } else {
            tracing::info!(%kind, name, %reason, "{}", notice.message);
            "Normal"
        };
        if let Err(error) = self.create(about, &notice, severity, false).await {
            tracing::warn!(%kind, name, %error, "could not record an Event");
        }
    }

    /// Whether the namespace of `about` is being deleted. The operator may not read namespaces, so it tries a write.
    pub async fn is_namespace_ending<K: Resource<DynamicType = ()>>(&self, about: &K) -> bool {
        let notice = Problem::new(Reason::Deleting, Reason::Deleting.meaning()).into();
        let answer = self.create(about, &notice, "Normal", true).await;
        matches!(answer, Err(kube::Error::Api(status)) if status.code == 403 && status.message.contains("being terminated"))
    }

    async fn create<K: Resource<DynamicType = ()>>(
        &self,
        about: &K,
        notice: &Notice,
        severity: &str,
        dry_run: bool,
    ) -> kube::Result<Event> {
        let prefix = format!("{}-", cut(&about.name_any(), 40).trim_end_matches('.'));
        let event = Event {
            metadata: ObjectMeta { generate_name: Some(prefix), ..ObjectMeta::default() },
            regarding: Some(about.object_ref(&())),
            type_: Some(severity.into()),
            reason: Some(notice.reason.to_string()),
            note: Some(cut(&notice.message, MAX_NOTE_BYTES).into()),
            action: Some("Reconcile".into()),
            event_time: Some(MicroTime(Timestamp::now())),
            reporting_controller: Some(NAME.into()),
            reporting_instance: Some(cut(&self.instance, 128).into()),
            ..Event::default()
        };
        let api = Api::namespaced(self.client.clone(), &about.namespace().unwrap_or_default());
        api.create(&PostParams { dry_run, ..PostParams::default() }, &event).await
    }
}
