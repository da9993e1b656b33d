//! `make demo`: a shop writes orders, and their events come out of Kafka.

use anyhow::{Result, ensure};
use outbox_tests::{Cluster, Kafka, Manifest, NEWEST_POSTGRES, Namespace, Postgres, Relay};

const TOPIC: &str = "events.order";

/// Each order's item, and whether its transaction commits.
const ORDERS: &[(&str, bool)] =
    &[("teapot", true), ("bicycle", true), ("piano", false), ("lamp", true)];

const PLACE_ORDER: &str = "\
WITH placed AS (INSERT INTO orders (item) VALUES ($1) RETURNING *)
INSERT INTO outbox_events (aggregate_type, aggregate_id, event_type, payload)
SELECT 'order', id, 'OrderPlaced', to_jsonb(placed) FROM placed";

pub async fn on_kubernetes() -> Result<()> {
    step("Building the image and installing the chart");
    let (cluster, (postgres, kafka)) = tokio::try_join!(Cluster::shared(), servers())?;
    println!("$ kubectl get pods --namespace {}", Cluster::SYSTEM);
    print!("{}", cluster.kubectl(&["get", "pods", "--namespace", Cluster::SYSTEM]).await?);

    step("Applying a pipeline");
    let manifest = Manifest::new(&postgres.uri(), &kafka.bootstrap());
    print!("{}", manifest.yaml()?);
    let shop = Namespace::new("shop").await?;
    shop.apply(&manifest).await?;
    shop.ready("orders").await?;
    for resource in ["outboxpipelines", "pods"] {
        println!("\n$ kubectl get {resource} --namespace shop");
        print!("{}", shop.kubectl(&["get", resource]).await?);
    }

    trade(&postgres, &kafka).await?;

    step("Deleting the pipeline, which drops its slot, and cleaning up");
    print!("{}", shop.kubectl(&["delete", "outboxpipeline/orders", "--timeout=2m"]).await?);
    postgres.until("SELECT count(*) = 0 FROM pg_replication_slots").await
}

pub async fn relay_alone() -> Result<()> {
    let (postgres, kafka) = servers().await?;

    step("Running `outbox-relay run pipeline.yaml --secrets-dir secrets`");
    let manifest = Manifest::new(&postgres.uri(), &kafka.bootstrap());
    print!("{}", manifest.yaml()?);
    let relay = Relay::start(&manifest)?;
    relay.ready().await?;

    trade(&postgres, &kafka).await?;

    step("Cleaning up");
    relay.terminate().await
}

async fn servers() -> Result<(Postgres, Kafka)> {
    step("Starting PostgreSQL and Kafka");
    tokio::try_join!(Postgres::start(NEWEST_POSTGRES, &[]), Kafka::private(&[]))
}

async fn trade(postgres: &Postgres, kafka: &Kafka) -> Result<()> {
    step("Writing orders, each with its event in the same transaction");
    println!("{PLACE_ORDER}\n");
    let mut client = postgres.client().await?;
    client.batch_execute("CREATE TABLE orders (id serial PRIMARY KEY, item text NOT NULL)").await?;
    for (item, commits) in ORDERS {
        let transaction = client.transaction().await?;
        transaction.execute(PLACE_ORDER, &[item]).await?;
        if *commits {
            transaction.commit().await?;
            println!("{item}: committed");
        } else {
            transaction.rollback().await?;
            println!("{item}: rolled back");
        }
    }

    step(&format!("Consuming {TOPIC} from Kafka"));
    let committed = ORDERS.iter().filter(|(_, commits)| *commits).count();
    let records = kafka.wait_for(TOPIC, committed).await?;
    for record in &records {
        let [key, id, kind, value] = [
            record.key_text(),
            record.header("id"),
            record.header("eventType"),
            record.value_text(),
        ]
        .map(Option::unwrap_or_default);
        println!("key={key}  id={id}  eventType={kind}  {value}");
    }
    ensure!(records.len() == committed, "{committed} orders gave {} records", records.len());
    Ok(())
}

fn step(title: &str) {
    println!("\n==> {title}");
}
