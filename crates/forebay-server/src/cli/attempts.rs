//! `forebay attempts`.

use forebay::{Attempt, AttemptOutcome, Cause};
use serde::Deserialize;

use super::CommandResult;
use super::connection::{ConnectionArgs, name};
use super::history_args::{PageArgs, PeriodArgs, more, with_query};
use super::output::{Format, paragraphs, table};
use super::text::{KEY_CHARACTERS_MAX, or_dash, shortened, span};
use crate::client::subscription_path;

const ANSWER_CHARACTERS_MAX: usize = 80;

#[derive(Debug, clap::Args)]
pub struct AttemptsArgs {
    /// The subscription
    #[arg(value_parser = name)]
    subscription: String,
    /// Only the tries of the event with this id
    #[arg(long, value_name = "ID")]
    event: Option<String>,
    /// Only those of events with this key
    #[arg(long)]
    key: Option<String>,
    /// Only those that ended so: acked or failed
    #[arg(long)]
    outcome: Option<AttemptOutcome>,
    /// Only those that failed for this cause, such as status, timeout, refused or nack
    #[arg(long)]
    cause: Option<Cause>,
    #[command(flatten)]
    period: PeriodArgs,
    #[command(flatten)]
    page: PageArgs,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Deserialize)]
struct Page {
    attempts: Vec<Attempt>,
    next: Option<String>,
}

pub async fn cmd_attempts(args: AttemptsArgs) -> CommandResult {
    let (outcome, cause) = (args.outcome.map(|it| it.as_str().into()), args.cause.map(|it| it.as_str().into()));
    let chosen = [("event", args.event), ("key", args.key), ("outcome", outcome), ("cause", cause)];
    let parameters = chosen.into_iter().chain(args.period.parameters()).chain(args.page.parameters());
    let path = with_query(&format!("{}/attempts", subscription_path(&args.subscription)), parameters);
    args.format.print(&args.connection.client()?.get(&path).await?, |page: Page| {
        if page.attempts.is_empty() {
            let which = "By default only failed tries and those that end them are recorded; see record_attempts.";
            return format!("{} has no such attempts on record. {which}", args.subscription);
        }
        let rows = page.attempts.iter().map(|attempt| {
            let [at, number, took, outcome, answer] = cells(attempt);
            let key = shortened(&or_dash(attempt.key.as_deref().map(str::to_owned)), KEY_CHARACTERS_MAX);
            [at, attempt.id.to_string(), key, number, took, outcome, answer]
        });
        paragraphs([table(["ENDED", "EVENT", "KEY", ">ATTEMPT", ">TOOK", "OUTCOME", "ANSWER"], rows), more(page.next)])
    })
}

/// When it ended, its number, how long it took, its outcome, and the answer.
pub fn cells(attempt: &Attempt) -> [String; 5] {
    let outcome = match (attempt.cause, attempt.then) {
        (Some(cause), Some(then)) => format!("failed ({cause}), then {}", then.as_str()),
        (Some(cause), None) => format!("failed ({cause})"),
        (None, _) => attempt.outcome.as_str().into(),
    };
    let answer = attempt.full_error().or_else(|| attempt.status.map(|status| format!("HTTP {status}")));
    [
        humantime::format_rfc3339_millis(attempt.at.into()).to_string(),
        attempt.attempt.to_string(),
        span(attempt.seconds),
        outcome,
        shortened(&or_dash(answer), ANSWER_CHARACTERS_MAX),
    ]
}
