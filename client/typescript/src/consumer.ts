// The idempotent consumer.

import { addAbortSignal } from "node:stream";
import { setTimeout } from "node:timers/promises";
import { context, defaultTextMapGetter, ROOT_CONTEXT } from "@opentelemetry/api";
import { W3CTraceContextPropagator } from "@opentelemetry/core";
import { type CommitOptionsPartition, Consumer, type ConsumerOptions, FetchIsolationLevels } from "@platformatic/kafka";
import type { Pool } from "pg";
import { apply, type Handler, prune } from "./database.ts";
import { describe, type EventRecord, FatalError, toRecord } from "./record.ts";

export { type EventRecord, FatalError, type Handler };

export interface Options {
  /** At least `clientId`, `bootstrapBrokers` and `groupId`. Set no deserializers. */
  kafka: ConsumerOptions<Buffer, Buffer, Buffer, Buffer>;
  topics: string[];
  /** Give it an `error` listener, as for any pool, and a `query_timeout`. */
  pool: Pool;
  handler: Handler;
  /** Once aborted, the consumer finishes the attempt in progress and leaves the group. */
  signal: AbortSignal;
  /** How long the group remembers an event; 30 days by default. A later repeat is handled again. */
  retentionMs?: number;
  /** Told of each failure that will be retried. The default is `console.warn`. */
  warn?: (message: string, error: unknown) => void;
}

const DEFAULT_RETENTION_MS = 30 * 24 * 60 * 60 * 1000;
const FIRST_PAUSE_MS = 100;
const LONGEST_PAUSE_MS = 5000;
const COMMIT_INTERVAL_MS = 1000;
const METADATA_INTERVAL_MS = 30_000;
const REJOIN_PAUSE_MS = 1000;
const PRUNE_SOON_MS = 100;
const PRUNE_LATER_MS = 10 * 60 * 1000;

/**
 * Applies each event to PostgreSQL once, and those of a partition in order.
 *
 * One transaction records the event's `id` header and the consumer group in `processed_events` and
 * runs the handler. The offset is committed only after that transaction. A failed attempt is rolled
 * back and repeated without limit, while all of this member's other records wait.
 */
export async function consume(options: Options): Promise<void> {
  const ended = new AbortController();
  const settings = {
    ...options,
    signal: AbortSignal.any([options.signal, ended.signal]),
    retentionMs: options.retentionMs ?? DEFAULT_RETENTION_MS,
    warn: options.warn ?? console.warn,
  };
  const pruning = keepPruning(settings);
  try {
    // After an error of Kafka's, a new member starts from the committed offsets.
    while (!settings.signal.aborted) {
      await serveAsMember(settings);
      await pause(REJOIN_PAUSE_MS, settings.signal);
    }
  } finally {
    ended.abort();
    await pruning;
  }
}

async function serveAsMember(settings: Required<Options>) {
  const { kafka, topics, signal, warn } = settings;
  const consumer = new Consumer(kafka);
  const broken = new AbortController();
  consumer.on("error", (error) => {
    broken.abort(error);
  });
  const stop = AbortSignal.any([signal, broken.signal]);

  const handled = new Map<string, CommitOptionsPartition>();
  let committedAt = performance.now();
  const commit = async () => {
    // The stream still yields what it fetched before a rebalance.
    const offsets = [...handled.values()].filter(({ topic, partition }) =>
      consumer.assignments?.some((own) => own.topic === topic && own.partitions.includes(partition)),
    );
    handled.clear();
    if (offsets.length > 0) await consumer.commit({ offsets });
    committedAt = performance.now();
  };

  try {
    watchPartitions(consumer, topics, stop).catch((error: unknown) => {
      broken.abort(error);
    });
    const stream = await consumer.consume({
      topics,
      mode: "committed",
      fallbackMode: "earliest",
      autocommit: false,
      isolationLevel: FetchIsolationLevels.READ_COMMITTED,
    });
    for await (const message of addAbortSignal(stop, stream)) {
      if (!(await handle(toRecord(message), { ...settings, signal: stop }))) break;
      const { topic, partition, offset, leaderEpoch } = message;
      handled.set(`${topic}/${partition}`, { topic, partition, offset: offset + 1n, leaderEpoch });
      if (stream.readableLength === 0 || performance.now() - committedAt > COMMIT_INTERVAL_MS) await commit();
    }
  } catch (error) {
    if (error instanceof FatalError) throw error;
    if (!signal.aborted) warn("Kafka failed, and the consumer will join again", error);
  } finally {
    broken.abort();
    await commit().catch((error: unknown) => {
      warn("could not commit the last offsets", error);
    });
    await consumer.close(true).catch((error: unknown) => {
      warn("could not leave the group", error);
    });
  }
}

/** Fails once a topic has more partitions. The library assigns them only when a member joins. */
async function watchPartitions(consumer: Consumer, topics: string[], signal: AbortSignal) {
  const count = async () => {
    const metadata = await consumer.metadata({ topics, forceUpdate: true });
    return topics.map((topic) => metadata.topics.get(topic)?.partitionsCount).join();
  };
  const first = await count();
  while (await pause(METADATA_INTERVAL_MS, signal)) {
    if ((await count()) !== first) throw new Error("a topic has gained partitions");
  }
}

/** Tries until the record is applied. False if it was told to stop first. */
async function handle(record: EventRecord, { kafka, pool, handler, signal, warn }: Required<Options>) {
  const headers = {
    traceparent: record.header("traceparent")?.toString(),
    tracestate: record.header("tracestate")?.toString(),
  };
  const parent = new W3CTraceContextPropagator().extract(ROOT_CONTEXT, headers, defaultTextMapGetter);
  for (let pauseMs = FIRST_PAUSE_MS; !signal.aborted; pauseMs = Math.min(2 * pauseMs, LONGEST_PAUSE_MS)) {
    try {
      await context.with(parent, () => apply(pool, kafka.groupId, record, handler));
      return true;
    } catch (error) {
      if (error instanceof FatalError) throw error;
      warn(`${describe(record)} failed, and will be tried again`, error);
      // Heartbeats go on meanwhile, so the member stays in its group.
      await pause(pauseMs, signal);
    }
  }
  return false;
}

async function keepPruning({ kafka, pool, retentionMs, signal, warn }: Required<Options>) {
  const intervalMs = Math.min(Math.max(retentionMs, PRUNE_SOON_MS), PRUNE_LATER_MS);
  // Not at once: after a long stop, the first records are repeats of the oldest entries.
  let more = false;
  while (await pause(more ? PRUNE_SOON_MS : intervalMs, signal)) {
    more = await prune(pool, kafka.groupId, retentionMs).catch((error: unknown) => {
      warn("could not prune processed_events", error);
      return false;
    });
  }
}

/** False if `signal` cut it short. */
function pause(ms: number, signal: AbortSignal): Promise<boolean> {
  return setTimeout(ms, true, { signal }).catch(() => false);
}
