//! `forebay dlq`.

use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use forebay::{SubscriptionStatus, Summary};
use http::Method;
use serde_json::{Map, Value, json};

use super::connection::{ConnectionArgs, name};
use super::history_args::{PageArgs, with_query};
use super::output::{Format, paragraphs, table};
use super::progress::with_spinner;
use super::repair::{self, PaceArgs, Repaired, Words};
use super::selection_args::{ActionArgs, LetterSelection, query, request_fields};
use super::shown_event::{Page, ShownEvent};
use super::text::{KEY_CHARACTERS_MAX, count, counted, harmless, or_dash, shortened, time};
use super::{CommandError, CommandResult};
use crate::client::{Client, encoded, subscription_path};

const ERROR_CHARACTERS_MAX: usize = 60;
const GROUP_ERROR_CHARACTERS_MAX: usize = 100;
/// As base64 this fits the server's limit on a request.
const BODY_BYTES_MAX: u64 = 1_500_000;
const REDRIVE: Words = Words { route: "dead-letters/redrive", verb: "redrive", past: "Redrove", noun: "dead letter" };
const PURGE: Words = Words { route: "dead-letters", verb: "purge", past: "Purged", ..REDRIVE };

#[derive(Debug, clap::Args)]
pub struct DlqArgs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// List a subscription's dead letters
    List {
        #[command(flatten)]
        letters: Letters,
        #[command(flatten)]
        page: PageArgs,
        /// Only the event with this id; may be repeated
        #[arg(long = "id", value_name = "ID")]
        ids: Vec<String>,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        selection: LetterSelection,
    },
    /// Count dead letters by cause, status and error
    Summary {
        #[command(flatten)]
        letters: Letters,
        #[command(flatten)]
        format: Format,
        #[command(flatten)]
        selection: LetterSelection,
    },
    /// Show one dead letter, with its error and its whole body
    Show {
        #[command(flatten)]
        letters: Letters,
        /// The event's id; by default, the first in the list
        #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
        id: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Deliver dead letters again, to this subscription alone, with fresh attempts
    Redrive {
        #[command(flatten)]
        pace: PaceArgs,
        #[command(flatten)]
        body: NewBody,
        #[command(flatten)]
        chosen: Chosen,
    },
    /// Delete dead letters
    Purge {
        /// Do not ask before purging them all
        #[arg(short, long)]
        yes: bool,
        #[command(flatten)]
        chosen: Chosen,
    },
}

#[derive(Debug, clap::Args)]
struct Letters {
    /// The subscription
    #[arg(value_parser = name)]
    subscription: String,
}

impl Letters {
    fn path(&self) -> String {
        format!("{}/dead-letters", subscription_path(&self.subscription))
    }

    fn none(&self, has_selection: bool) -> String {
        format!("{} has no {}dead letters.", self.subscription, if has_selection { "such " } else { "" })
    }
}

#[derive(Debug, clap::Args)]
struct Chosen {
    #[command(flatten)]
    letters: Letters,
    /// The events' ids; by default, all that the other flags select
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    #[command(flatten)]
    action: ActionArgs,
    #[command(flatten)]
    selection: LetterSelection,
}

#[derive(Debug, clap::Args)]
struct NewBody {
    /// With one id: deliver this in place of the event's body, to this subscription alone
    #[arg(long, value_name = "TEXT", requires = "ids", group = "new_body")]
    body: Option<String>,
    /// The same, from a file; - is standard input
    #[arg(long, value_name = "FILE", requires = "ids", group = "new_body")]
    file: Option<PathBuf>,
    /// The new body's content type; by default, the event's own
    #[arg(long, value_name = "TYPE", requires = "new_body")]
    content_type: Option<String>,
}

impl NewBody {
    fn add_to(self, request: &mut Map<String, Value>) -> CommandResult {
        let bytes = self.file.as_deref().map(read_body).transpose()?.or(self.body.map(String::into_bytes));
        request.extend(bytes.map(|bytes| ("base64".into(), BASE64_STANDARD.encode(bytes).into())));
        request.extend(self.content_type.map(|content_type| ("content_type".into(), content_type.into())));
        Ok(())
    }
}

fn read_body(path: &Path) -> CommandResult<Vec<u8>> {
    let unreadable = |error| CommandError::usage(format!("cannot read {}: {error}", path.display()));
    let file: Box<dyn Read> =
        if path == "-" { Box::new(io::stdin()) } else { Box::new(std::fs::File::open(path).map_err(unreadable)?) };
    let mut bytes = Vec::new();
    match file.take(BODY_BYTES_MAX + 1).read_to_end(&mut bytes).map_err(unreadable)? as u64 {
        ..=BODY_BYTES_MAX => Ok(bytes),
        _ => Err(CommandError::usage(format!("a new body is at most {} bytes", count(BODY_BYTES_MAX)))),
    }
}

pub async fn cmd_dlq(args: DlqArgs) -> CommandResult {
    let client = args.connection.client()?;
    match args.action {
        Action::List { letters, page, ids, format, selection } => {
            let selection = query(&selection, &ids);
            let path = with_query(&letters.path(), page.parameters()) + &selection;
            let reply = with_spinner("searching", client.get(&path)).await?;
            format.print(&reply, |page| list(&letters, page, !selection.is_empty()))
        }
        Action::Summary { letters, format, selection } => {
            let selection = query(&selection, &[]);
            let path = format!("{}/summary?{}", letters.path(), selection.trim_start_matches('&'));
            let reply = with_spinner("counting", client.get(&path)).await?;
            format.print(&reply, |groups| summary(&letters, groups, !selection.is_empty()))
        }
        Action::Show { letters, id, format } => {
            let id = match id {
                Some(id) => id,
                None => first_id(&client, &letters).await?,
            };
            let reply = client.get(&format!("{}/{}", letters.path(), encoded(&id))).await?;
            format.print(&reply, |letter: ShownEvent| letter.in_full())
        }
        Action::Redrive { pace, body, chosen: Chosen { letters, ids, action, selection } } => {
            let mut request = request_fields(&selection, &ids);
            body.add_to(&mut request)?;
            repair::start(&client, &letters.subscription, &REDRIVE, request, &action, &pace).await
        }
        Action::Purge { yes, chosen } => purge(&client, chosen, yes).await,
    }
}

async fn first_id(client: &Client, letters: &Letters) -> CommandResult<String> {
    let mut page: Page = client.get(&format!("{}?limit=1", letters.path())).await?.json()?;
    page.events.pop().map(|letter| letter.id).ok_or_else(|| CommandError::failed(letters.none(false)))
}

async fn purge(client: &Client, Chosen { letters, ids, action, selection }: Chosen, yes: bool) -> CommandResult {
    let mut request = request_fields(&selection, &ids);
    let must_ask = request.is_empty() && !yes && !action.dry_run && io::stderr().is_terminal();
    action.add_to(&mut request);
    if must_ask {
        // Letters that die while the question is open are no part of the answer.
        let status: SubscriptionStatus = client.get(&subscription_path(&letters.subscription)).await?.json()?;
        let dry_run = json!({"until": status.as_of, "dry_run": true});
        let counting = with_spinner("counting", client.call(Method::DELETE, &letters.path(), &dry_run)).await?;
        let Repaired { selected, .. } = counting.json()?;
        let question = format!(
            "Purge {} of {}? They cannot be brought back.",
            counted(selected, PURGE.noun),
            letters.subscription
        );
        if selected > 0 && !is_confirmed(&question)? {
            return Err(CommandError::failed("nothing was purged").hint("answer y, or give --yes"));
        }
        request.insert("until".into(), json!(status.as_of));
        request.insert("at_most".into(), action.at_most.map_or(selected, |at_most| at_most.min(selected)).into());
    }
    let reply = with_spinner("purging", client.call(Method::DELETE, &letters.path(), &request)).await?;
    repair::report(&reply, &PURGE, &action)
}

fn is_confirmed(question: &str) -> io::Result<bool> {
    write!(io::stderr(), "{question} [y/N] ")?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim().to_lowercase().as_str(), "y" | "yes"))
}

fn summary(letters: &Letters, summary: Summary, has_selection: bool) -> String {
    if summary.groups.is_empty() {
        return letters.none(has_selection);
    }
    let rows = summary.groups.into_iter().map(|group| {
        [
            count(group.count),
            or_dash(group.cause.map(|cause| cause.to_string())),
            or_dash(group.status.map(|status| status.to_string())),
            time(group.first_at),
            time(group.last_at),
            or_dash(group.group),
            shortened(&group.error, GROUP_ERROR_CHARACTERS_MAX),
        ]
    });
    let (total, name) = (counted(summary.total, "dead letter"), &letters.subscription);
    paragraphs([
        table([">COUNT", "CAUSE", "STATUS", "FIRST", "LAST", "GROUP", "ERROR"], rows),
        format!("{total} in all. To resend one group: forebay dlq redrive {name} --group GROUP"),
    ])
}

fn list(letters: &Letters, page: Page, has_selection: bool) -> String {
    if page.events.is_empty() {
        return letters.none(has_selection);
    }
    let rows = page.events.into_iter().map(|letter| {
        let cause = letter.cause();
        [
            letter.id,
            letter.topic,
            shortened(&or_dash(letter.key), KEY_CHARACTERS_MAX),
            or_dash(letter.failed_at.map(time)),
            or_dash(letter.attempts.map(|attempts| attempts.to_string())),
            or_dash(cause),
            shortened(&or_dash(letter.error), ERROR_CHARACTERS_MAX),
        ]
    });
    let more = page.next.map(|next| match has_selection {
        true => format!("More: the same command, with --after {next}"),
        false => format!("More: forebay dlq list {} --after {next}", letters.subscription),
    });
    paragraphs([
        table(["ID", "TOPIC", "KEY", "FAILED", ">ATTEMPTS", "CAUSE", "ERROR"], rows),
        harmless(&more.unwrap_or_default()),
    ])
}
