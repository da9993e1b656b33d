// A record as a handler sees it.

import type { Message } from "@platformatic/kafka";

/** The consumer cannot go on. No offset has passed a record that was not handled. */
export class FatalError extends Error {
  override name = "FatalError";
}

/** A Kafka record that has an `id` header. */
export interface EventRecord {
  /** The `id` header, which every repeat of the event shares. */
  id: Buffer;
  key: Buffer | undefined;
  /** The payload. A tombstone has none. */
  value: Buffer | undefined;
  /** The first header of this name, such as `eventType`. */
  header(name: string): Buffer | undefined;
  topic: string;
  partition: number;
  offset: bigint;
}

export function toRecord(message: Message): EventRecord {
  const { key, value, topic, partition, offset } = message;
  const header = (name: string) => message.headerEntries.find(([key]) => String(key) === name)?.[1];
  const id = header("id");
  if (id === undefined) {
    throw new FatalError(
      `${describe(message)} has no id header; stop what wrote it, and move the group's offset past it`,
    );
  }
  return { id, key, value, header, topic, partition, offset };
}

export function describe({ topic, partition, offset }: Message | EventRecord): string {
  return `the record at offset ${offset} of ${topic}, partition ${partition},`;
}
