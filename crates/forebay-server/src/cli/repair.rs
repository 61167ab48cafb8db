//! Starting a redrive or a replay, following it to its end, and stopping it.

use std::time::{Duration, Instant};

use forebay::{RepairStatus, SubscriptionStatus};
use http::Method;
use indicatif::ProgressBar;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::connection::name;
use super::interrupt::interrupted;
use super::output::{Format, print, remark, table};
use super::progress::{style, with_spinner};
use super::selection_args::{ActionArgs, EventSelection, request_fields};
use super::text::{count, counted, harmless, or_dash, rate, time, word};
use super::{CommandError, CommandResult};
use crate::client::{Client, Reply, encoded, subscription_path};

const POLL_GAP: Duration = Duration::from_millis(250);

#[derive(Debug, clap::Args)]
pub struct PaceArgs {
    /// The most events a second
    #[arg(long, value_name = "N", value_parser = events_a_second)]
    rate: Option<f64>,
    /// Do not wait for a repair that goes on in the background; --json implies this
    #[arg(long)]
    detach: bool,
}

fn events_a_second(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate: &f64| rate.is_finite() && *rate > 0.0).ok_or("expected a number above 0")
}

#[derive(Debug, clap::Args)]
pub struct ReplayArgs {
    /// The subscription
    #[arg(value_parser = name)]
    name: String,
    /// The events' ids; without any, --since is required
    #[arg(value_name = "ID", required_unless_present = "since")]
    ids: Vec<String>,
    #[command(flatten)]
    pace: PaceArgs,
    #[command(flatten)]
    action: ActionArgs,
    #[command(flatten)]
    selection: EventSelection,
}

/// The answer to a redrive, a purge or a replay.
#[derive(Deserialize)]
pub struct Repaired {
    #[serde(alias = "redriven", alias = "purged", alias = "replayed")]
    pub selected: u64,
    repair: Option<RepairStatus>,
    warning: Option<String>,
}

/// How a command words what it does.
pub struct Words {
    pub route: &'static str,
    pub verb: &'static str,
    pub past: &'static str,
    pub noun: &'static str,
}

pub async fn cmd_replay(client: &Client, args: ReplayArgs) -> CommandResult {
    let words = Words { route: "replay", verb: "replay", past: "Replayed", noun: "event" };
    start(client, &args.name, &words, request_fields(&args.selection, &args.ids), &args.action, &args.pace).await
}

pub async fn cmd_stop(client: &Client, name: &str, id: &str, format: Format) -> CommandResult {
    let reply = client.delete(&format!("{}/repairs/{}", subscription_path(name), encoded(id))).await?;
    format.print(&reply, |repair: RepairStatus| {
        format!(
            "Stopped the {} after {} of {}.",
            word(repair.kind),
            count(repair.done),
            counted(repair.selected, "event")
        )
    })
}

pub async fn start(
    client: &Client,
    name: &str,
    words: &Words,
    mut request: Map<String, Value>,
    action: &ActionArgs,
    pace: &PaceArgs,
) -> CommandResult {
    action.add_to(&mut request);
    request.extend(pace.rate.map(|rate| ("rate".into(), rate.into())));
    let path = format!("{}/{}", subscription_path(name), words.route);
    let reply = with_spinner("selecting", client.call(Method::POST, &path, &request)).await?;
    let Repaired { selected, repair, warning } = reply.json()?;
    if let Some(warning) = warning {
        remark(&format!("warning: {warning}"));
    }
    let Some(repair) = repair.filter(|_| !action.format.json) else { return report(&reply, words, action) };

    let (events, id) = (counted(selected, words.noun), harmless(&repair.id));
    let goes_on = format!(
        "The {} of {events} goes on in the background. To stop it: forebay subscriptions stop-repair {name} {id}",
        words.verb
    );
    if pace.detach {
        return print(&goes_on);
    }
    let bar = ProgressBar::new(selected).with_style(style("{wide_bar} {human_pos}/{human_len}  {msg}{eta} left"));
    let interrupted = interrupted()?;
    let outcome = tokio::select! {
        ended = follow(client, name, &repair.id, &bar) => Some(ended),
        () = interrupted => None,
    };
    bar.finish_and_clear();
    match outcome {
        Some(Ok(true)) => print(&format!("{} {events}.", words.past)),
        Some(Ok(false)) => print(&format!("{name} is not delivering now. {goes_on}")),
        Some(Err(error)) => Err(error.hint(goes_on)),
        None => print(&goes_on),
    }
}

pub fn report(reply: &Reply, words: &Words, action: &ActionArgs) -> CommandResult {
    action.format.print(reply, |Repaired { selected, .. }| match counted(selected, words.noun) {
        events if action.dry_run => format!("Would {} {events}.", words.verb),
        events => format!("{} {events}.", words.past),
    })
}

/// Waits for the repair's end; false if it cannot end as things stand.
async fn follow(client: &Client, name: &str, id: &str, bar: &ProgressBar) -> CommandResult<bool> {
    const STILL_MAX: Duration = Duration::from_secs(5);
    const OUTAGE_MAX: Duration = Duration::from_secs(60);
    let (mut moved_at, mut answered_at) = (Instant::now(), Instant::now());
    loop {
        match client.get(&subscription_path(name)).await.and_then(|reply| reply.json::<SubscriptionStatus>()) {
            Ok(status) => {
                answered_at = Instant::now();
                match status.repairs.iter().find(|repair| repair.id == id) {
                    // After a restart its repairs show only once it has attached.
                    None if status.state == forebay::State::Waiting => {}
                    None => return Ok(true),
                    Some(repair) if repair.done != bar.position() || status.in_flight > 0 => {
                        bar.set_position(repair.done);
                        moved_at = answered_at;
                    }
                    // Events wait and none is in flight: it is paused, or its consumer is away.
                    Some(_)
                        if (status.ledger.lag > 0 || status.state == forebay::State::Expired)
                            && moved_at.elapsed() > STILL_MAX =>
                    {
                        return Ok(false);
                    }
                    Some(_) => {}
                }
                bar.set_message("");
            }
            Err(error) if error.is_outage() && answered_at.elapsed() < OUTAGE_MAX => bar.set_message("no answer; "),
            Err(error) => return Err(CommandError::from(error)),
        }
        tokio::time::sleep(POLL_GAP).await;
    }
}

/// For a subscription's status; empty if there are none.
pub fn repairs_table(repairs: &[RepairStatus]) -> String {
    if repairs.is_empty() {
        return String::new();
    }
    let rows = repairs.iter().map(|repair| {
        let RepairStatus { id, kind, selected, done, started_at, .. } = repair;
        [id.clone(), word(kind), time(*started_at), count(*done), count(*selected), or_dash(repair.rate.map(rate))]
    });
    table(["REPAIR", "KIND", "STARTED", ">DONE", ">SELECTED", ">RATE/S"], rows)
}
