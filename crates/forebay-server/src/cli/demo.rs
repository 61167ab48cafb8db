//! `forebay demo`.

use std::net::SocketAddr;
use std::time::Duration;

use forebay::{Delivery, Failure, Forebay, NewEvent};
use serde_json::{Value, json};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep};

use super::logging::LogArgs;
use super::output::print;
use super::server::{Server, Signals};
use super::telemetry::Telemetry;
use super::{CommandError, CommandResult};
use crate::config::{ConfigFiles, parse_listen, process_environment};

/// Short spans, so that trends show within seconds. The subscriptions are not in it, so that they can be changed.
const CONFIG: &str = "[server]\nrate_window = \"15s\"\n\n[topics.orders]\nretention = \"90s\"\n";
const TICK: Duration = Duration::from_millis(50);
const ORDERS_PER_TICK: u64 = 10;
/// One order in this many has an amount that billing cannot read.
const ORDERS_PER_POISON: u64 = 10_000;
const OUTAGE_EVERY_SECONDS: u64 = 120;
const OUTAGE_SECONDS: std::ops::Range<u64> = 40..55;

#[derive(Debug, clap::Args)]
pub struct DemoArgs {
    /// The address and port to listen on; port 0 takes a free one
    #[arg(long, value_name = "ADDR", value_parser = parse_listen, default_value = "127.0.0.1:4710")]
    listen: SocketAddr,
    #[command(flatten)]
    log: LogArgs,
}

pub async fn cmd_demo(args: DemoArgs) -> CommandResult {
    if !args.listen.ip().is_loopback() {
        return Err(CommandError::usage("the demo has no tokens, so it listens only on a loopback address"));
    }
    args.log.start()?;
    let signals = Signals::listen()?;
    let folder = tempfile::Builder::new().prefix("forebay-demo-").tempdir()?;
    let file = folder.path().join("forebay.toml");
    std::fs::write(&file, CONFIG)?;
    let mut files = ConfigFiles::default();
    files.config = Some(file);
    let load = || {
        let mut loaded = files.draft()?.load(&process_environment)?;
        (loaded.server.listen, loaded.server.data_dir) = (args.listen, folder.path().join("data"));
        Ok(loaded)
    };
    let telemetry = Telemetry::start();
    let server = Server::start(&load()?).await?;
    if let Err(error) =
        subscribe(&server.app.engine).await.map_err(CommandError::from).and_then(|()| print(&tour(&server.url)))
    {
        server.stop().await;
        return Err(error);
    }
    let producer = tokio::spawn(produce(server.app.engine.clone()));
    let outcome = server.run(signals, load).await;
    producer.abort();
    telemetry.stop().await;
    outcome
}

async fn subscribe(engine: &Forebay) -> forebay::Result<()> {
    let billing = json!({"topics": ["orders"], "max_attempts": 4, "retry_delay": "250ms", "breaker_reset": "5s"});
    engine.set_subscription("billing", billing).await?;
    engine.set_subscription("analytics", json!({"topics": ["orders"], "concurrency": 2})).await?;
    engine.set_subscription("search", json!({"topics": ["orders"]})).await?;
    let started = Instant::now();
    engine.handle("billing", move |delivery| bill(delivery, started)).await?;
    engine.handle("analytics", |_| work(20)).await?;
    engine.handle("search", |_| work(2)).await
}

async fn work(milliseconds: u64) -> Result<(), Failure> {
    sleep(Duration::from_millis(milliseconds)).await;
    Ok(())
}

async fn bill(delivery: Delivery, started: Instant) -> Result<(), Failure> {
    if OUTAGE_SECONDS.contains(&(started.elapsed().as_secs() % OUTAGE_EVERY_SECONDS)) {
        return Err(Failure::unavailable("the billing database is restarting"));
    }
    work(5).await?;
    match delivery.event.data::<Value>()?["amount"] {
        Value::Number(_) if fastrand::u8(..50) == 0 => Err(Failure::new("the card network timed out")),
        Value::Number(_) => Ok(()),
        _ => Err(Failure::new("amount is not a number")),
    }
}

async fn produce(engine: Forebay) {
    let mut ticks = interval(TICK);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Skip);
    for first in (0..).step_by(ORDERS_PER_TICK as usize) {
        ticks.tick().await;
        if let Err(error) = engine.publish_batch("orders", (first..first + ORDERS_PER_TICK).map(order).collect()).await
        {
            tracing::debug!("the demo's producer was refused: {error}");
        }
    }
}

fn order(number: u64) -> NewEvent {
    let customer = format!("customer-{}", fastrand::u32(..500));
    let amount = if number % ORDERS_PER_POISON == 100 { json!("twelve") } else { json!(fastrand::u32(5..500)) };
    let body = json!({"order": number, "customer": customer, "amount": amount});
    NewEvent::new(body.to_string()).with_content_type("application/json").with_key(&customer)
}

fn tour(url: &str) -> String {
    format!(
        "The demo publishes 200 orders a second, kept for 90 s, to three subscriptions:

  search     is healthy.
  billing    fails now and then, cannot read a rare order, and is down for 15 s every two minutes.
  analytics  is too slow, and will lose events in about three minutes unless you act.

Open the console at {url}/ or, in another terminal:

  export FOREBAY_URL={url}
  forebay subscriptions status --watch                 lag, rates and the time until loss
  forebay doctor                                       what broke, why, and the fix
  forebay dlq list billing                             the order that billing gave up on
  forebay lab --from analytics --say \"fix it\"          try the fix on a simulated clock
  forebay subscriptions set analytics concurrency=6    make it for real

Findings appear below as they are raised. Ctrl-C stops the demo and deletes its data."
    )
}
