//! Which database a session has reached.

use outbox_crds::status::DatabaseStatus;
use outbox_wire::{Result, Session};

pub async fn identify(session: &Session, servers: String) -> Result<DatabaseStatus> {
    let observed = "json_build_array(current_database(), has_function_privilege('pg_control_system()', 'EXECUTE'))";
    let (name, readable): (String, bool) = session.value(observed, &[]).await?;
    let system_identifier = match readable {
        true => {
            session.value("SELECT system_identifier::text FROM pg_control_system()", &[]).await.ok()
        }
        false => None,
    };
    Ok(DatabaseStatus { servers, name, system_identifier })
}
