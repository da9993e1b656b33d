// Writing an event.

import { randomUUID } from "node:crypto";
import { context, defaultTextMapSetter } from "@opentelemetry/api";
import { W3CTraceContextPropagator } from "@opentelemetry/core";
import { type ClientBase, escapeIdentifier } from "pg";

/** Something that happened to an aggregate, such as an order. */
export interface Event {
  /** By default the record goes to the topic `events.AGGREGATE_TYPE`. */
  aggregateType: string;
  /** The record's key. */
  aggregateId: string;
  /** The header `eventType`. */
  eventType: string;
  /** The record's value, as JSON. */
  payload: unknown;
  headers?: Record<string, string>;
}

/** An outbox table with the columns that `outbox.create` gives it. */
export class Outbox {
  readonly #insert: string;

  /** Give both names as the catalog holds them, with no quotes. */
  constructor(schema = "public", table = "outbox_events") {
    this.#insert = `
      INSERT INTO ${escapeIdentifier(schema)}.${escapeIdentifier(table)}
        (id, aggregate_type, aggregate_id, event_type, payload, headers, traceparent)
      VALUES ($1, $2, $3, $4, $5, $6, $7)`;
  }

  /**
   * Inserts `event` with the current trace context, and returns its id. `transaction` is the client
   * on which you ran BEGIN. The event is published if, and only if, you commit.
   */
  async write(transaction: ClientBase, event: Event): Promise<string> {
    if (event.payload === undefined) throw new TypeError("the event has no payload");
    const trace: Record<string, string> = {};
    new W3CTraceContextPropagator().inject(context.active(), trace, defaultTextMapSetter);
    const headers = { ...event.headers, ...(trace.tracestate && { tracestate: trace.tracestate }) };
    const id = randomUUID();
    await transaction.query(this.#insert, [
      id,
      event.aggregateType,
      event.aggregateId,
      event.eventType,
      // Left to itself, pg would send an array as an SQL array, and a string with no quotes.
      JSON.stringify(event.payload),
      Object.keys(headers).length > 0 ? JSON.stringify(headers) : null,
      trace.traceparent,
    ]);
    return id;
  }
}
