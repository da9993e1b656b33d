//! Whoever makes, drops and grants the tenants' tables, and the operator that publishes them.

use crate::{
    application,
    postgres::{Alteration, TENANTS},
    world::World,
};

/// Once the load has ended, it only mends.
pub fn step(world: &World, under_load: bool) {
    let (run, mut postgres) = (&world.run, world.postgres.borrow_mut());
    if under_load && run.one_in(40) && application::begin_tenant(run, &world.setup, &mut postgres) {
        run.cover("a table is made");
    }
    let table = run.pick(&TENANTS);
    let tenant = postgres.tenant(table);
    let (alteration, situation) = match run.below(160) {
        _ if !tenant.exists => return,
        0..40 if tenant.entry.is_none() => (Alteration::Publish, "a table is published"),
        40..50 if tenant.is_revoked => (Alteration::Grant, "a table is fit again"),
        50 if under_load => (Alteration::Revoke, "a table is unfit"),
        51 if under_load && tenant.entry.is_some() => {
            (Alteration::Unpublish, "a tenant is unpublished")
        }
        52 if under_load => (Alteration::Drop, "a table is dropped"),
        _ => return,
    };
    if postgres.alter_tenant(table, alteration).is_some() {
        run.cover(situation);
    }
}
