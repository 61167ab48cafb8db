//! `forebay subscriptions status`.

use std::io::{self, IsTerminal};
use std::time::Duration;

use forebay::{CircuitState, Ledger, Loss, SubscriptionStatus};
use indicatif::HumanBytes;
use serde::Deserialize;

use super::CommandResult;
use super::connection::name;
use super::interrupt::until_interrupted;
use super::output::{Format, fields, paragraphs, print, remark, table};
use super::repair::repairs_table;
use super::setting_args::settings_table;
use super::text::{ago, count, or_dash, rate, span, time, word};
use crate::client::{Client, ClientError, Reply, subscription_path};

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";
const LEGEND: &str = "LAG: not yet tried. PENDING: in flight or waiting for a retry. DEAD: out of attempts.\n\
                      BEHIND: how long the oldest unfinished event has been due.";

#[derive(Debug, clap::Args)]
pub struct StatusArgs {
    /// Show this subscription in detail
    #[arg(value_parser = name)]
    name: Option<String>,
    /// Show it afresh every second
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    format: Format,
}

impl StatusArgs {
    fn text(&self, reply: &Reply) -> CommandResult<String> {
        if self.name.is_some() { self.format.text(reply, detail) } else { self.format.text(reply, overview) }
    }
}

#[derive(Deserialize)]
struct Subscriptions {
    subscriptions: Vec<SubscriptionStatus>,
}

pub async fn cmd_status(client: Client, args: StatusArgs) -> CommandResult {
    let path = args.name.as_deref().map_or_else(|| "/v1/subscriptions".into(), subscription_path);
    let reply = client.get(&path).await?;
    if !args.watch {
        return print(&args.text(&reply)?);
    }
    until_interrupted(async move {
        let separator = match (args.format.json, io::stdout().is_terminal()) {
            (true, _) => "",
            (false, true) => CLEAR_SCREEN,
            (false, false) => "\n",
        };
        let mut latest: Result<Reply, ClientError> = Ok(reply);
        loop {
            match latest {
                Ok(reply) => print(&format!("{separator}{}", args.text(&reply)?))?,
                Err(error) if error.is_outage() => remark(&format!("waiting: {error}")),
                Err(error) => return Err(error.into()),
            }
            tokio::time::sleep(WATCH_INTERVAL).await;
            latest = client.get(&path).await;
        }
    })
    .await
}

fn overview(Subscriptions { subscriptions }: Subscriptions) -> String {
    if subscriptions.is_empty() {
        return "There are no subscriptions yet. Make one with: forebay subscriptions set NAME topics=TOPIC [target=URL]"
            .into();
    }
    let rows = subscriptions.iter().map(|status| {
        let ledger = &status.ledger;
        [
            status.name.clone(),
            word(status.mode),
            state(status),
            format!("{}{}", if ledger.exact { "" } else { "~" }, count(ledger.lag)),
            count(ledger.pending),
            count(ledger.dead),
            count(ledger.lost),
            span(status.lag_seconds),
            rate(status.publish_rate),
            rate(status.finish_rate),
            next_loss(status),
        ]
    });
    let headings = [
        "SUBSCRIPTION",
        "MODE",
        "STATE",
        ">LAG",
        ">PENDING",
        ">DEAD",
        ">LOST",
        ">BEHIND",
        ">IN/S",
        ">OUT/S",
        "NEXT LOSS",
    ];
    paragraphs([table(headings, rows), LEGEND.into()])
}

fn state(status: &SubscriptionStatus) -> String {
    let breaker = match status.circuit_state {
        CircuitState::Closed => "",
        CircuitState::Open => ", breaker open",
        CircuitState::HalfOpen => ", breaker probing",
    };
    format!("{}{breaker}", word(status.state))
}

fn next_loss(status: &SubscriptionStatus) -> String {
    match status.seconds_until_loss {
        None if status.loss_unknown => "unknown".into(),
        None => "never".into(),
        Some(seconds) if seconds <= 0.0 => "LOSING NOW".into(),
        Some(seconds) if status.loss_unknown => format!("unknown, within {}", span(seconds)),
        Some(seconds) => format!("in {}", span(seconds)),
    }
}

fn detail(status: SubscriptionStatus) -> String {
    let declared = if status.declared { " (declared in the server's file)" } else { "" };
    let each = status.delivery_seconds.map(|seconds| format!(", {} a delivery", span(seconds))).unwrap_or_default();
    let summary = fields([
        ("Subscription", format!("{}{declared}", status.name)),
        ("Topics", status.topics.join(", ")),
        ("Mode", word(status.mode)),
        ("State", state(&status)),
        ("Behind", format!("{}, with {} waiting", span(status.lag_seconds), HumanBytes(status.backlog_bytes))),
        ("Next loss", next_loss(&status)),
        ("Rates", format!("{}/s in, {}/s out{each}", rate(status.publish_rate), rate(status.finish_rate))),
        ("In flight", format!("{} of {}", count(status.in_flight.into()), count(status.concurrency.into()))),
        ("Last finished", ago(status.last_finished_at, status.as_of)),
        ("Last error", or_dash(status.last_error.clone())),
    ]);
    let settings = settings_table(&status.settings, &status.origins, |origin| origin != "built-in");
    paragraphs([summary, ledger(&status.ledger), repairs_table(&status.repairs), losses(&status.losses), settings])
}

fn ledger(ledger: &Ledger) -> String {
    let lines = [
        ("received", ledger.received, if ledger.exact { "the sum of the rest" } else { "the sum; some are estimates" }),
        ("lag", ledger.lag, "due, and not yet tried"),
        ("pending", ledger.pending, "in flight, or waiting for a retry"),
        ("delayed", ledger.delayed, "not yet due"),
        ("acked", ledger.acked, "delivered"),
        ("dead", ledger.dead, "out of attempts or parked; see `forebay dlq list`"),
        ("filtered", ledger.filtered, "rejected by the filter"),
        ("skipped", ledger.skipped, "passed over by a seek or a resume"),
        ("discarded", ledger.discarded, "dropped after the last attempt, or purged"),
        ("lost", ledger.lost, "removed before delivery"),
    ];
    table(["LEDGER", ">EVENTS", ""], lines.map(|(name, events, meaning)| [name.into(), count(events), meaning.into()]))
}

fn losses(losses: &[Loss]) -> String {
    if losses.is_empty() {
        return String::new();
    }
    let rows = losses.iter().map(|loss| {
        let (first, last) = (loss.first_id.to_string(), loss.last_id.to_string());
        [time(loss.at), loss.topic.clone(), loss.reason.as_str().into(), count(loss.count), first, last]
    });
    table(["LOST AT", "TOPIC", "REASON", ">EVENTS", "FIRST ID", "LAST ID"], rows)
}
