// All that a consumer does with the table of ../../processed_events.sql.

import { type ClientBase, DatabaseError, type Pool } from "pg";
import { type EventRecord, FatalError } from "./record.ts";

/** Only what it does through `transaction` happens once. To pass over a record, return. */
export type Handler = (transaction: ClientBase, record: EventRecord) => Promise<void>;

// Without these settings, a backend that waits for a lock, or whose member is gone, would keep its
// claim, and each retry would leave one more behind it.
const BEGIN = `
  BEGIN;
  SET LOCAL client_connection_check_interval = '2s';
  SET LOCAL idle_in_transaction_session_timeout = '4min'`;

// Waits for any other member that is handling the same event, and gives no row if that commits.
const CLAIM = `
  INSERT INTO processed_events (consumer_group, id, id_sha256) VALUES ($1, $2, sha256($2))
  ON CONFLICT DO NOTHING RETURNING pg_current_xact_id()::text AS xid`;

// Fails in an aborted transaction, whose COMMIT would roll back and report success. It also makes
// the commit wait for the disk, or a crash could undo what the offset has passed.
const CONFIRM = `
  SELECT set_config('synchronous_commit',
                    replace(current_setting('synchronous_commit'), 'off', 'on'), true)
  WHERE pg_current_xact_id()::text = $1`;

const PRUNE = `
  DELETE FROM processed_events WHERE consumer_group = $1 AND id_sha256 = ANY (ARRAY(
    SELECT id_sha256 FROM processed_events
    WHERE consumer_group = $1 AND processed_at < now() - make_interval(secs => $2)
    ORDER BY processed_at LIMIT $3 FOR UPDATE SKIP LOCKED))`;
const PRUNE_BATCH = 1000;

const UNDEFINED_TABLE = "42P01";
const IN_FAILED_SQL_TRANSACTION = "25P02";

/** Resolves once the effects of `record` are committed, now or by an earlier delivery. */
export async function apply(pool: Pool, group: string, record: EventRecord, handler: Handler): Promise<void> {
  const client = await pool.connect();
  // A lost connection fails the next query. With no listener it would also end the process.
  const ignore = () => undefined;
  client.on("error", ignore);
  try {
    await transact(client, group, record, handler);
  } catch (error) {
    // Closing the connection rolls back, whatever state it is in.
    client.release(true);
    throw error;
  }
  client.off("error", ignore).release();
}

async function transact(client: ClientBase, group: string, record: EventRecord, handler: Handler) {
  await client.query(BEGIN);
  const claim = await client.query<{ xid: string }>(CLAIM, [group, record.id]).catch((error: unknown) => {
    if (!hasCode(error, UNDEFINED_TABLE)) throw error;
    throw new FatalError("no table processed_events is on the search path; run processed_events.sql");
  });
  const xid = claim.rows[0]?.xid;
  if (xid === undefined) {
    await client.query("ROLLBACK");
    return;
  }

  await handler(client, record);

  const confirmed = await client.query(CONFIRM, [xid]).catch((error: unknown) => {
    if (!hasCode(error, IN_FAILED_SQL_TRANSACTION)) throw error;
    throw new Error("the handler ignored an SQL error; throw it, or use a savepoint");
  });
  if (confirmed.rowCount !== 1) {
    throw new Error("the handler ended its transaction; leave that to the consumer");
  }
  await client.query("COMMIT");
}

/** Deletes one batch of old entries, and tells whether there may be more. */
export async function prune(pool: Pool, group: string, ageMs: number): Promise<boolean> {
  const deleted = await pool.query(PRUNE, [group, ageMs / 1000, PRUNE_BATCH]);
  return deleted.rowCount === PRUNE_BATCH;
}

function hasCode(error: unknown, code: string): boolean {
  return error instanceof DatabaseError && error.code === code;
}
