//! `forebay subscriptions status`.

use std::io::{self, IsTerminal};
use std::time::Duration;

use forebay::{CircuitState, Ledger, Loss, SubscriptionStatus};
use indicatif::HumanBytes;
use serde::Deserialize;

use super::CommandResult;
use super::connection::name;
use super::history_args::with_query;
use super::interrupt::until_interrupted;
use super::output::{Format, fields, paragraphs, print, remark, table};
use super::repair::repairs_table;
use super::setting_args::settings_table;
use super::text::{ago, count, harmless, or_dash, rate, span, time, word};
use crate::client::{Client, ClientError, Reply, subscription_path};

const PAGE_DEFAULT: u32 = 100;
const WATCH_INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[J";
const LEGEND: &str = "LAG: not yet tried. PENDING: in flight or waiting for a retry. DEAD: out of attempts.\n\
                      BEHIND: how long the oldest unfinished event has been due.";

#[derive(Debug, clap::Args)]
pub struct StatusArgs {
    /// Show this subscription in detail
    #[arg(value_parser = name)]
    name: Option<String>,
    #[command(flatten)]
    list: ListArgs,
    /// Show it afresh every second
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Debug, clap::Args)]
#[group(conflicts_with = "name", multiple = true)]
struct ListArgs {
    /// List those that read this topic
    #[arg(long, value_parser = name)]
    topic: Option<String>,
    /// List those in this state, such as paused or disabled
    #[arg(long)]
    state: Option<String>,
    /// List those with this label
    #[arg(long, value_name = "NAME:VALUE")]
    label: Option<String>,
    /// List those with this in their name
    #[arg(long, value_name = "TEXT")]
    search: Option<String>,
    /// The most to list; by default 100, or with --json all
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..=forebay::LIST_MAX as i64))]
    limit: Option<u32>,
    /// Go on from where an earlier list ended
    #[arg(long, value_name = "NEXT")]
    after: Option<String>,
}

impl ListArgs {
    fn conditions(&self) -> [(&'static str, Option<String>); 5] {
        let Self { topic, state, label, search, after, .. } = self;
        [("topic", topic), ("state", state), ("label", label), ("search", search), ("after", after)]
            .map(|(name, value)| (name, value.clone()))
    }

    fn is_narrowed(&self) -> bool {
        self.conditions().iter().any(|(_, value)| value.is_some())
    }
}

impl StatusArgs {
    fn path(&self) -> String {
        let limit = self.list.limit.or((!self.format.json).then_some(PAGE_DEFAULT)).map(|limit| limit.to_string());
        let list = || with_query("/v1/subscriptions", self.list.conditions().into_iter().chain([("limit", limit)]));
        self.name.as_deref().map_or_else(list, subscription_path)
    }

    fn text(&self, reply: &Reply) -> CommandResult<String> {
        match self.name {
            Some(_) => self.format.text(reply, detail),
            None => self.format.text(reply, |page| overview(page, self.list.is_narrowed())),
        }
    }
}

#[derive(Deserialize)]
struct Subscriptions {
    subscriptions: Vec<SubscriptionStatus>,
    next: Option<String>,
}

pub async fn cmd_status(client: Client, args: StatusArgs) -> CommandResult {
    let path = args.path();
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

fn overview(Subscriptions { subscriptions, next }: Subscriptions, is_narrowed: bool) -> String {
    let more = next.map(|next| {
        harmless(&format!(
            "There are more: add --after {next}, or narrow it with --search, --label, --topic or --state"
        ))
    });
    if subscriptions.is_empty() && (is_narrowed || more.is_some()) {
        return more.unwrap_or_else(|| "No subscription matches.".into());
    } else if subscriptions.is_empty() {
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
    paragraphs([table(headings, rows), LEGEND.into(), more.unwrap_or_default()])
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
        ("filtered", ledger.filtered, "rejected by match or filter"),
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
