//! What one of a pipeline's relays keeps for as long as it runs, whether it leads or stands by.

use std::cell::Cell;

use outbox_postgres::state::{Frontier, StandbyWait};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::{
    board::Board,
    config::Config,
    telemetry::{Metrics, Tracer},
};

pub struct Replica {
    pub config: Config,
    pub board: Board,
    pub metrics: Metrics,
    pub tracer: Option<Tracer>,
    /// Who holds the lease, as status shows it.
    pub name: String,
    /// How a person runs a task for this pipeline.
    pub task_command: String,
    pub stop: CancellationToken,
    /// Asks for a pass of maintenance, if this relay does any.
    pub survey_wanted: Notify,
    /// How far any replica is known to have sent. It outlives connections, to be held against the next primary.
    pub frontier: Cell<Option<Frontier>>,
    /// As the leader last reported it. The row lacks it for a moment at each takeover.
    pub standby_wait: Cell<Option<StandbyWait>>,
}
