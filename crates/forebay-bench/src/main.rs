//! `forebay-bench redis|rabbitmq|kafka URL TOPIC COUNT` consumes and acknowledges COUNT waiting events with the
//! broker's bare client, and prints how many a second. `forebay-bench hyper URL TOPIC COUNT` posts that many to URL.

mod push;

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use futures_util::StreamExt;
use lapin::options::{BasicAckOptions, BasicConsumeOptions, BasicQosOptions};
use rdkafka::consumer::{BaseConsumer, CommitMode, Consumer};
use redis::TypedCommands;
use redis::streams::StreamReadOptions;

/// As in the server.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

const BATCH: usize = 1000;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [kind, url, topic, count] = &arguments[..] else { bail!("usage: forebay-bench KIND URL TOPIC COUNT") };
    let count: usize = count.parse()?;
    let took = match kind.as_str() {
        "redis" => redis(url, topic, count),
        "rabbitmq" => tokio::runtime::Runtime::new()?.block_on(rabbitmq(url, topic, count)),
        "kafka" => kafka(url, topic, count),
        "hyper" => {
            tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(push::push(url, topic, count))
        }
        _ => bail!("there is no client {kind}"),
    }?;
    println!("{}", count as f64 / took.as_secs_f64());
    Ok(())
}

fn redis(url: &str, stream: &str, count: usize) -> Result<Duration> {
    let mut connection = redis::Client::open(url)?.get_connection()?;
    connection.xgroup_create(stream, "bare", "0")?;
    let options = StreamReadOptions::default().group("bare", "one").count(BATCH);
    let (began, mut finished) = (Instant::now(), 0);
    while finished < count {
        let reply = connection.xread_options(&[stream], &[">"], &options)?.context("the stream ran dry")?;
        let ids: Vec<_> = reply.keys.iter().flat_map(|key| &key.ids).map(|entry| &entry.id).collect();
        ensure!(!ids.is_empty(), "the stream ran dry");
        finished += connection.xack(stream, "bare", &ids)?;
    }
    Ok(began.elapsed())
}

async fn rabbitmq(url: &str, queue: &str, count: usize) -> Result<Duration> {
    let connection = lapin::Connection::connect(url, lapin::ConnectionProperties::default()).await?;
    let channel = connection.create_channel().await?;
    channel.basic_qos(BATCH as u16, BasicQosOptions::default()).await?;
    let began = Instant::now();
    let mut deliveries =
        channel.basic_consume(queue.into(), "bare".into(), BasicConsumeOptions::default(), Default::default()).await?;
    for _ in 0..count {
        deliveries.next().await.context("the queue was closed")??.ack(BasicAckOptions::default()).await?;
    }
    Ok(began.elapsed())
}

fn kafka(url: &str, topic: &str, count: usize) -> Result<Duration> {
    let consumer: BaseConsumer = rdkafka::ClientConfig::new()
        .set("bootstrap.servers", url.trim_start_matches("kafka://"))
        .set("group.id", format!("bare-{topic}"))
        .set("auto.offset.reset", "earliest")
        .set("enable.auto.commit", "false")
        .set("fetch.queue.backoff.ms", "10")
        .create()?;
    consumer.subscribe(&[topic])?;
    let mut began = None;
    for consumed in 1..=count {
        // A poll also comes back empty when it has served a rebalance.
        (0..60).find_map(|_| consumer.poll(Duration::from_secs(1))).context("the topic ran dry")??;
        // Joining the group is not timed.
        began.get_or_insert_with(Instant::now);
        if consumed % BATCH == 0 {
            consumer.commit_consumer_state(if consumed == count { CommitMode::Sync } else { CommitMode::Async })?;
        }
    }
    began.map(|began| began.elapsed()).context("nothing to consume")
}
