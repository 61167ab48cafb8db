//! `forebay trace`.

use super::CommandResult;
use super::attempts::cells;
use super::connection::{ConnectionArgs, name};
use super::output::{Format, paragraphs, print, remark, table};
use super::search::search;
use super::selection_args;
use super::shown_event::{ShownEvent, SubscriptionState};
use super::text::{or_dash, time};
use crate::client::{encoded, topic_path};

const KEY_EVENTS_MAX: usize = 100;

#[derive(Debug, clap::Args)]
pub struct TraceArgs {
    /// The event's topic
    #[arg(value_parser = name)]
    topic: String,
    /// The event's id, as `publish` and `tail` print it
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new(), required_unless_present = "key")]
    id: Option<String>,
    /// Trace each event with this key, oldest first
    #[arg(long, conflicts_with = "id")]
    key: Option<String>,
    /// With --key, only events published from this time on, such as 2026-01-31T09:00:00Z or 12h
    #[arg(long, value_name = "TIME", conflicts_with = "id", value_parser = selection_args::time_text)]
    since: Option<String>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub async fn cmd_trace(args: TraceArgs) -> CommandResult {
    let client = args.connection.client()?;
    let path = |id: &str| format!("{}/events/{}", topic_path(&args.topic), encoded(id));
    let Some(key) = &args.key else {
        return args.format.print(&client.get(&path(args.id.as_deref().unwrap_or_default())).await?, in_full);
    };
    let since = args.since.as_deref().map(|since| format!("&since={}", encoded(since))).unwrap_or_default();
    let mut found =
        search(&client, &args.topic, &format!("&key={}{since}", encoded(key)), None, KEY_EVENTS_MAX).await?;
    for (index, event) in found.shown()?.iter().enumerate() {
        found.events[index] = client.get(&path(&event.id)).await?.json()?;
    }
    if args.format.json {
        return found.print_json();
    } else if found.events.is_empty() {
        remark(&format!("{} holds no event with that key.", args.topic));
        return Ok(());
    } else if found.next.is_some() {
        remark(&format!("These are the first {KEY_EVENTS_MAX} events with that key. See later ones with --since."));
    }
    print(&paragraphs(found.shown()?.into_iter().map(in_full)))
}

fn in_full(event: ShownEvent) -> String {
    let states = if event.subscriptions.is_empty() {
        "Nobody subscribes to this topic.".into()
    } else {
        let headings = ["SUBSCRIPTION", "STATE", ">ATTEMPTS SPENT", "NEXT TRY", "LAST ERROR"];
        table(headings, event.subscriptions.iter().map(row))
    };
    paragraphs([event.in_full(), states, tries(&event.subscriptions)])
}

fn row(entry: &SubscriptionState) -> [String; 5] {
    let state = match entry.state.as_str() {
        "pending" if entry.in_flight => "pending (in flight)",
        "pending" => "pending (waits for a retry)",
        "lag" => "lag (not yet tried)",
        other => other,
    };
    let behind = entry.behind.as_ref().map(|id| format!(", behind {id}")).unwrap_or_default();
    [
        entry.name.clone(),
        format!("{state}{behind}"),
        entry.attempts.to_string(),
        or_dash(entry.due_at.map(time)),
        or_dash(entry.error.clone()),
    ]
}

fn tries(entries: &[SubscriptionState]) -> String {
    let tries = entries.iter().flat_map(|entry| entry.history.iter().map(|attempt| (&entry.name, cells(attempt))));
    let rows: Vec<_> = tries
        .map(|(name, [at, number, took, outcome, answer])| [name.clone(), at, number, took, outcome, answer])
        .collect();
    if rows.is_empty() {
        return String::new();
    }
    table(["SUBSCRIPTION", "ENDED", ">ATTEMPT", ">TOOK", "OUTCOME", "ANSWER"], rows)
}
