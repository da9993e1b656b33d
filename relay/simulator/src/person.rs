//! Whoever looks after the pipeline: they run tasks, and mend what it halts at.

use outbox_crds::Reason;
use serde_json::{Value, json};

use crate::world::World;

/// Reads the status now and then.
pub fn step(world: &World) {
    let run = &world.run;
    if !run.one_in(8) {
        return;
    }
    let says = |reason| world.hosts.iter().any(|host| host.leads() && host.reason() == reason);
    if says(Reason::BadEvent) && world.halts_at_bad_events.take() {
        // A new spec rolls the relays.
        world.hosts.iter().for_each(|host| host.stop(run.now()));
    }
    let gap = {
        let postgres = world.postgres.borrow();
        let reported = postgres.state().report.iter().flat_map(|report| &report.tables);
        let mut halted = reported.filter(|(_, problem)| problem.reason == Reason::GapHalted);
        let of_table = halted.find_map(|(name, _)| {
            postgres.row().waiting().iter().find(|table| table.print.name == *name)?.gap.clone()
        });
        let of_slot = postgres.row().gap.clone().filter(|_| says(Reason::GapHalted));
        of_slot.or(of_table).filter(|gap| {
            postgres.state().tasks.iter().all(|task| task.action.gap() != Some(&gap.id))
        })
    };
    if let Some(gap) = gap {
        submit(world, json!({run.pick(&["recover", "recover", "acceptGap"]): {"gap": gap.id}}));
    }
}

/// Changes `spec.detached`, now and then before the relays have done what it says.
pub fn detach_or_attach(world: &World, may_detach: bool) {
    let run = &world.run;
    let acts = match world.is_detached.get() {
        false => may_detach && run.one_in(60),
        true if world.hosts.iter().any(|host| host.reason() == Reason::Detached) => run.one_in(20),
        true => may_detach && run.one_in(300),
    };
    if acts {
        world.is_detached.update(|it| !it);
        run.log(format_args!("person: sets detached to {}", world.is_detached.get()));
        world.hosts.iter().for_each(|host| host.stop(run.now()));
    }
}

/// Asks for every row of a streamed table that can be seen now. Gives whether the task was recorded.
pub fn replay(world: &World) -> bool {
    let Some(task) = submit(world, json!({"replay": {"from": "1970-01-01T00:00:00Z"}})) else {
        return false;
    };
    let postgres = world.postgres.borrow();
    let rows = postgres.events.iter().filter(|event| {
        !event.is_message()
            && postgres.sees(event)
            && postgres.row().oids().contains(&event.table())
    });
    world.replays.borrow_mut().insert(task, rows.map(|event| event.id).collect());
    true
}

/// Raises the topic's limit, and asks for the dead letters to be sent. Gives whether the task was recorded.
pub fn retry_dead_letters(world: &World) -> bool {
    let has_any = world.postgres.borrow().events.iter().any(|event| event.is_parked);
    world.kafka.borrow_mut().accepts_poison |= has_any;
    has_any && submit(world, json!({"retryDeadLetters": {}})).is_some()
}

/// Gives the task's id, which is also its time in microseconds.
fn submit(world: &World, action: Value) -> Option<i64> {
    let (run, mut postgres) = (&world.run, world.postgres.borrow_mut());
    let created_at = outbox_engine::ports::Clock::wall_time(&**run);
    let id = created_at.as_microsecond();
    let tasks = &postgres.state().tasks;
    if !postgres.is_up()
        || (tasks.len() > 2 && action.get("recover").or(action.get("acceptGap")).is_none())
        || tasks.iter().any(|task| task.id == id)
    {
        return None;
    }
    run.log(format_args!("person: asks for {action}"));
    let task = json!({"id": id, "name": "t", "action": action, "created_at": created_at, "phase": "Pending", "events": 0, "message": ""});
    postgres.update(|state| state.tasks.push(serde_json::from_value(task).unwrap()));
    Some(id)
}
