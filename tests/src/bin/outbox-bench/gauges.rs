//! Watches readers from outside, through Kafka and the kernel, so that none reports on itself.

use std::{
    collections::HashMap,
    fs,
    path::Path,
    sync::{Arc, Mutex, PoisonError},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use outbox_tests::{DEADLINE, Kafka, eventually};
use rdkafka::{
    ClientConfig, Message, Offset, TopicPartitionList,
    consumer::{BaseConsumer, Consumer},
    message::Headers,
};
use tokio::task::spawn_blocking;

use crate::rig::{PARTITIONS, Rig};

/// In user and system mode, over all threads that the process has had, and the children that have ended.
pub fn cpu_seconds(pid: i32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let (_, fields) = stat.rsplit_once(')').context("a malformed stat")?;
    let ticks = fields.split_whitespace().skip(11).take(4).map(str::parse::<f64>);
    Ok(ticks.sum::<Result<f64, _>>()? / 100.0)
}

/// Of all of the server's processes.
fn database_cpu_seconds(data: &Path) -> Result<f64> {
    let file = fs::read_to_string(data.join("postmaster.pid"))?;
    let postmaster = file.lines().next().context("an empty postmaster.pid")?;
    let children = fs::read_to_string(format!("/proc/{postmaster}/task/{postmaster}/children"))?;
    // One that has ended meanwhile counts as the postmaster's.
    let pids = children.split_whitespace().chain([postmaster]).flat_map(str::parse);
    Ok(pids.flat_map(cpu_seconds).sum())
}

/// Of processes with one thread each, to the nanosecond.
pub fn precise_cpu_seconds(pids: &[i32]) -> Result<f64> {
    let nanoseconds = |pid: &i32| -> Result<f64> {
        let counts = fs::read_to_string(format!("/proc/{pid}/schedstat"))?;
        Ok(counts.split(' ').next().context("an empty schedstat")?.parse()?)
    };
    Ok(pids.iter().map(nanoseconds).sum::<Result<f64>>()? / 1e9)
}

pub async fn wal_bytes(client: &tokio_postgres::Client) -> Result<f64> {
    Ok(client
        .query_one("SELECT (pg_current_wal_insert_lsn() - '0/0')::float8", &[])
        .await?
        .try_get(0)?)
}

pub fn peak_mebibytes(pid: i32) -> Result<f64> {
    Ok(outbox_tests::peak_memory(pid)? as f64 / f64::from(1 << 20))
}

/// Resident memory less the pages of files, which the kernel takes back as it likes.
pub fn anonymous_mebibytes(pid: i32) -> Result<f64> {
    let counts = fs::read_to_string(format!("/proc/{pid}/statm"))?;
    let pages = counts.split_whitespace().map(str::parse).collect::<Result<Vec<f64>, _>>()?;
    let [_, resident, of_files, ..] = pages[..] else { bail!("a malformed statm") };
    Ok((resident - of_files) / 256.0)
}

pub fn millis(span: Duration) -> f64 {
    span.as_secs_f64() * 1000.0
}

fn consumer(kafka: &Kafka) -> Result<BaseConsumer> {
    let mut config = ClientConfig::new();
    config.set("bootstrap.servers", kafka.bootstrap()).set("group.id", "bench");
    Ok(config.set("enable.auto.commit", "false").set("enable.metrics.push", "false").create()?)
}

fn partitions(topic: &str) -> Result<TopicPartitionList> {
    let mut all = TopicPartitionList::new();
    all.add_partition_range(topic, 0, PARTITIONS - 1);
    all.set_all_offsets(Offset::End)?;
    Ok(all)
}

/// The sum of a topic's end offsets, cheaply enough to ask often.
#[derive(Clone)]
pub struct EndOffsets(Arc<BaseConsumer>, String);

impl EndOffsets {
    pub fn new(kafka: &Kafka, topic: &str) -> Result<Self> {
        Ok(Self(consumer(kafka)?.into(), topic.into()))
    }

    fn read_blocking(&self) -> Result<f64> {
        let ends = self.0.offsets_for_times(partitions(&self.1)?, DEADLINE)?;
        Ok(ends.elements().iter().flat_map(|end| end.offset().to_raw()).sum::<i64>() as f64)
    }

    pub async fn read(&self) -> Result<f64> {
        let this = self.clone();
        spawn_blocking(move || this.read_blocking()).await?
    }
}

pub struct Pace {
    pub per_second: f64,
    /// Of the reader, and of the database.
    pub cpu_micros_per_event: [f64; 2],
}

/// Waits until the topic's end offsets reach `count`, and gives the pace from a tenth of the way on.
pub async fn pace(rig: &Rig<'_>, count: u32, pid: i32) -> Result<Pace> {
    let ends = EndOffsets::new(&rig.bench.kafka, &rig.outbox.topic())?;
    let (count, data) = (f64::from(count), rig.postgres.data());
    spawn_blocking(move || {
        let (began, mut start) = (Instant::now(), None);
        loop {
            let sent = ends.read_blocking()?;
            let now = Instant::now();
            let cpu = || anyhow::Ok([cpu_seconds(pid)?, database_cpu_seconds(&data)?]);
            if sent >= count {
                let (then, before, cpu_before): (Instant, f64, [f64; 2]) =
                    start.context("too short a run")?;
                let cpu = cpu()?;
                return Ok(Pace {
                    per_second: (sent - before) / (now - then).as_secs_f64(),
                    cpu_micros_per_event: [0, 1]
                        .map(|of| (cpu[of] - cpu_before[of]) / (sent - before) * 1e6),
                });
            } else if sent >= count / 10.0 && start.is_none() {
                start = Some((now, sent, cpu()?));
            }
            ensure!(now - began < 15 * DEADLINE, "only {sent} of {count} records have come");
            std::thread::sleep(Duration::from_millis(25));
        }
    })
    .await?
}

/// A `read_committed` consumer that notes when each id first arrives.
pub struct Tap(Arc<Mutex<HashMap<String, Instant>>>);

impl Tap {
    pub async fn new(kafka: &Kafka, topic: &str) -> Result<Self> {
        let (consumer, mut from) = (consumer(kafka)?, TopicPartitionList::new());
        for (partition, end) in kafka.end_offsets(topic).await? {
            from.add_partition_offset(topic, partition, Offset::Offset(end))?;
        }
        consumer.assign(&from)?;
        let tap = Self(Arc::default());
        let arrivals = Arc::downgrade(&tap.0);
        std::thread::spawn(move || {
            while let Some(arrivals) = arrivals.upgrade() {
                let Some(Ok(message)) = consumer.poll(Duration::from_millis(100)) else { continue };
                let now = Instant::now();
                let mut headers = message.headers().into_iter().flat_map(Headers::iter);
                let id = headers.find(|header| header.key == "id").and_then(|header| header.value);
                let id = String::from_utf8_lossy(id.unwrap_or_default()).into_owned();
                arrivals.lock().unwrap_or_else(PoisonError::into_inner).entry(id).or_insert(now);
            }
        });
        Ok(tap)
    }

    pub async fn arrival(&self, id: &str) -> Result<Instant> {
        let look = || self.0.lock().unwrap_or_else(PoisonError::into_inner).get(id).copied();
        eventually("the event arrives", DEADLINE, || async { look().context("it has not") }).await
    }
}
