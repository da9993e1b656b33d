//! Sends dead letters again, one at a time, with a producer of its own.

use outbox_crds::{Problem, task::Phase};
use outbox_model::{DeadLetterBody, Lsn, Table, Task};
use outbox_records::{MessageMapper, Origin};

use super::Ending;
use crate::{
    kafka::{KafkaSink, Position},
    leader::Leader,
    ports::{DeadLetterStore, Environment, TaskStore},
    stream::{Event, RelationMapper},
};

pub(super) async fn run<E: Environment>(
    leader: &Leader<'_, E>,
    task: Task,
    ids: Vec<String>,
) -> Result<Ending, Problem> {
    let store = leader.store;
    if task.phase == Phase::Pending {
        if let Some(id) = store.unknown_dead_letter(&ids).await? {
            return Ok(Ending(Phase::Failed, format!("No dead letter has the id {id:?}.")));
        }
        store.update_task(task.id, Phase::Running, None, "").await?;
    }
    let mut sink = leader.relay.sink(&leader.session.secrets)?;
    let (mut seq, mut left, mut last_reason) = (0, 0, String::new());
    while let Some(letter) = store.next_dead_letter(task.id, &ids, seq).await? {
        seq = letter.seq;
        let still_bad = match letter.body {
            Ok(body) => resend(leader, &mut sink, body, letter.table.as_ref()).await?,
            Err(why) => Some(why),
        };
        match still_bad {
            None => store.dead_letter_sent(seq, task.id).await?,
            Some(why) => {
                store.dead_letter_refused(seq, &why).await?;
                (left, last_reason) = (left + 1, why);
            }
        }
    }
    Ok(match left {
        0 => Ending(Phase::Succeeded, "The dead letters are delivered.".into()),
        _ => Ending(
            Phase::Failed,
            format!("{left} of the dead letters stay parked. The last: {last_reason}."),
        ),
    })
}

/// Returns once Kafka has acknowledged the event, or gives why it is still bad.
async fn resend<E: Environment>(
    leader: &Leader<'_, E>,
    sink: &mut KafkaSink<'_, E>,
    body: DeadLetterBody,
    table: Option<&Table>,
) -> Result<Option<String>, Problem> {
    let record = &leader.pipeline.spec.record;
    let (mut rows, bytes) = match body {
        DeadLetterBody::Message(content) => (None, content),
        DeadLetterBody::Row(values) => match RelationMapper::of_values(record, &values, table) {
            Ok((mapper, bytes)) => (Some(mapper), bytes),
            Err(problem) => return Ok(Some(problem.cause)),
        },
        DeadLetterBody::Oversize(..) => return Ok(Some("it is past the size limit".into())),
    };
    let mut messages = MessageMapper::new(record);
    let (origin, position) =
        (Origin::Table { resend: Some("retry") }, Position { commit: Lsn(0), index: 1 });
    let event = Event { bytes: &bytes, oversize: None, origin, position };
    sink.prepare().await?;
    sink.parts().0.isolate(position);
    let still_bad = sink.send(|dispatcher, producer, now| match &mut rows {
        Some(mapper) => mapper.offer(event, (dispatcher, producer), now),
        None => event.offer_message(&mut messages, (dispatcher, producer), now),
    });
    Ok(still_bad.await?.map(|letter| letter.reason))
}
