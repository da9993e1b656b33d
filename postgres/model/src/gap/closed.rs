//! A gap that has closed. The pipeline's row keeps the last few, since one can open and close between two looks.

use outbox_crds::{Problem, Reason};
use serde::{Deserialize, Serialize};

use super::{Gap, GapCause};
use crate::Rows;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClosedGap {
    pub gap: Gap,
    pub closing: Closing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Closing {
    Recovered,
    Accepted,
    /// The slot could be read after all.
    Withdrawn,
}

impl Closing {
    pub fn after_sending(rows: Rows) -> Self {
        if rows == Rows::None { Self::Accepted } else { Self::Recovered }
    }
}

impl ClosedGap {
    pub const MAX_KEPT: usize = 10;

    /// What an Event says of it.
    pub fn problem(&self) -> Problem {
        let Gap { id, cause, .. } = &self.gap;
        let (reason, how) = match self.closing {
            Closing::Recovered if *cause == GapCause::Detached => {
                let cause = "the pipeline has a slot again, and any rows that were written while it was detached are sent";
                return Problem::new(Reason::Attached, cause);
            }
            Closing::Recovered => {
                (Reason::GapRecovered, "the rows that Kafka may have lacked are sent")
            }
            Closing::Withdrawn => (Reason::GapRecovered, "the slot could be read after all"),
            Closing::Accepted => (Reason::GapAccepted, "a task has accepted that"),
        };
        Problem::new(reason, format!("the gap {id} opened because {cause}, and {how}"))
    }
}
