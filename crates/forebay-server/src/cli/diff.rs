//! `forebay diff`.

use forebay::{Difference, Effect};
use http::Method;
use serde_json::Value;

use super::connection::ConnectionArgs;
use super::output::{Format, paragraphs};
use super::text::{counted, harmless, shortened};
use super::{CommandError, CommandResult};
use crate::config::{ConfigError, ConfigFiles, process_environment};
use crate::http::{DiffAnswer, DiffRequest};

const VALUE_CHARACTERS_MAX: usize = 200;

#[derive(Debug, clap::Args)]
pub struct DiffArgs {
    /// The file to compare; the same as --config
    #[arg(conflicts_with = "config")]
    file: Option<std::path::PathBuf>,
    #[command(flatten)]
    files: ConfigFiles,
    /// Exit 1 if a change would drop events
    #[arg(long)]
    strict: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub async fn cmd_diff(mut args: DiffArgs) -> CommandResult {
    args.files.config = args.file.or(args.files.config);
    let draft = args.files.draft()?;
    if draft.files.is_empty() {
        return Err(
            CommandError::usage("there is no forebay.toml here").hint("name a file, as in forebay diff new.toml")
        );
    }
    let (config, locations) = draft.into_request(&process_environment)?;
    let reply = args.connection.client()?.call(Method::POST, "/v1/diff", &DiffRequest { config }).await?;
    let answer: DiffAnswer = reply.json()?;
    if answer.refusals.is_empty() || args.format.json {
        args.format.print(&reply, |answer: DiffAnswer| render(&answer))?;
    }
    let refusals = answer.refusals.iter().map(|refusal| locations.problem(&refusal.path, harmless(&refusal.message)));
    ConfigError::check(refusals.collect())
        .map_err(|error| CommandError::from(error).hint("a reload would be refused"))?;
    if args.strict && warnings(&answer) > 0 { Err(CommandError::silent()) } else { Ok(()) }
}

fn warnings(answer: &DiffAnswer) -> u64 {
    answer.differences.iter().map(|difference| difference.warnings.len() as u64).sum()
}

fn render(answer: &DiffAnswer) -> String {
    if answer.differences.is_empty() {
        return "A reload would change nothing.".into();
    }
    let later = answer.after_restart.iter().map(|change| format!("note: {change} takes effect only after a restart"));
    let changes = counted(answer.differences.len() as u64, "change");
    let verdict = format!("A reload would make {changes}, with {}.", counted(warnings(answer), "warning"));
    paragraphs(answer.differences.iter().map(paragraph).chain([lines(later.chain([verdict]))]))
}

fn paragraph(Difference { kind, name, effect, old, new, warnings, .. }: &Difference) -> String {
    let heading = match effect {
        Effect::Add => format!("+ {kind} {name}"),
        Effect::Remove => format!("- {kind} {name}"),
        Effect::Orphan => format!("- {kind} {name} becomes an orphan"),
        _ => format!("~ {kind} {name}"),
    };
    let keys = new.iter().map(|(key, value)| match old.get(key) {
        None => format!("    {key} = {}", shown(value)),
        Some(before) if before == value => format!("    {key} is replaced"),
        Some(before) => format!("    {key}: {} -> {}", shown(before), shown(value)),
    });
    let warnings = warnings.iter().map(|warning| format!("    warning: {warning}"));
    lines([heading].into_iter().chain(keys).chain(warnings))
}

fn lines(lines: impl Iterator<Item = String>) -> String {
    lines.map(|line| harmless(line.trim_end())).collect::<Vec<_>>().join("\n")
}

fn shown(value: &Value) -> String {
    if value.is_null() { "none".into() } else { shortened(&value.to_string(), VALUE_CHARACTERS_MAX) }
}
