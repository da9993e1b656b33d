// An application whose logic is two SQL functions that a test defines.
// tests/src/bin/outbox-application.rs is its twin.

import { setTimeout } from "node:timers/promises";
import { context, trace, TraceFlags } from "@opentelemetry/api";
import { AsyncLocalStorageContextManager } from "@opentelemetry/context-async-hooks";
import { TraceState } from "@opentelemetry/core";
import { Client, Pool } from "pg";
import type { Handler } from "../src/consumer.ts";
import { Outbox } from "../src/outbox.ts";

interface Writer {
  role: "writer";
  uri: string;
  schema: string;
  table: string;
  aggregateType: string;
}

interface Consumer {
  role: "consumer";
  uri: string;
  topic: string;
  kafka: { "bootstrap.servers": string; "group.id": string; "group.instance.id"?: string };
  retentionMs: number;
}

interface Change {
  key: string;
  payload: unknown;
  trace: string;
  keep: boolean;
}

async function write({ uri, schema, table, aggregateType }: Writer) {
  const outbox = new Outbox(schema, table);
  const client = new Client(uri);
  await client.connect();
  for (;;) {
    await client.query("BEGIN");
    const [change] = (await client.query<Change>("SELECT * FROM change()")).rows;
    if (!change) throw new Error("change() gave no row");
    const request = trace.setSpanContext(context.active(), {
      traceId: change.trace,
      spanId: "0000000000000001",
      traceFlags: TraceFlags.SAMPLED,
      traceState: new TraceState("vendor=1"),
    });
    const event = { aggregateType, aggregateId: change.key, eventType: "Changed", payload: change.payload };
    await context.with(request, () => outbox.write(client, { ...event, headers: { tenant: "acme" } }));
    // Most kills are to find an event written and not committed.
    await setTimeout(10);
    await client.query(change.keep ? "COMMIT" : "ROLLBACK");
  }
}

const handler: Handler = async (transaction, record) => {
  const value = record.value?.toString() ?? "";
  const traceId = trace.getSpanContext(context.active())?.traceId;
  try {
    await transaction.query("SELECT handle($1, $2, $3)", [record.id, value, traceId]);
  } catch (error) {
    if (value === "roll back") await transaction.query("ROLLBACK");
    else if (value !== "swallow") throw error;
  }
};

async function read({ uri, topic, kafka, retentionMs }: Consumer) {
  const shutdown = new AbortController();
  process.once("SIGTERM", () => {
    shutdown.abort();
  });
  // Writers start often, and need not load a Kafka client.
  const { consume } = await import("../src/consumer.ts");
  const pool = new Pool({ connectionString: uri }).on("error", console.warn);
  const instance = kafka["group.instance.id"];
  await consume({
    kafka: {
      clientId: "application",
      bootstrapBrokers: [kafka["bootstrap.servers"]],
      groupId: kafka["group.id"],
      ...(instance && { groupInstanceId: instance }),
      heartbeatInterval: 500,
      maxWaitTime: 200,
    },
    topics: [topic],
    pool,
    handler,
    signal: shutdown.signal,
    retentionMs,
  });
  await pool.end();
}

context.setGlobalContextManager(new AsyncLocalStorageContextManager().enable());
const role = JSON.parse(process.env.APPLICATION ?? "") as Writer | Consumer;
await (role.role === "writer" ? write(role) : read(role));
