//! `forebay lab`.

use std::fs::File;
use std::io::{self, IsTerminal, Read};

use forebay_lab::scenario::FILE_BYTES_MAX;
use forebay_lab::{LabError, Report, Request, Session, Source};
use rustyline::error::ReadlineError;

use super::connection::{ConnectionArgs, name};
use super::output::{paragraphs, print};
use super::text::harmless_lines;
use super::{CommandError, CommandResult};
use crate::client::subscription_path;

#[derive(Debug, clap::Args)]
pub struct LabArgs {
    /// A scenario file, or one of: default, outage, poison, hot-key, consumer-first, overload
    #[arg(conflicts_with = "from")]
    scenario: Option<String>,
    /// Apply a command, such as "set consumers to 6" or "fix it", in place of the prompt; repeat it for more
    #[arg(long, value_name = "COMMAND")]
    say: Vec<String>,
    /// Start from a live subscription's settings, backlog, traffic and failures
    #[arg(long, value_name = "SUBSCRIPTION", value_parser = name)]
    from: Option<String>,
    /// The same seed gives the same run
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,
    /// Print the result as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    connection: ConnectionArgs,
}

impl From<LabError> for CommandError {
    fn from(error: LabError) -> Self {
        Self::usage(harmless_lines(&error.to_string()))
    }
}

pub async fn cmd_lab(args: LabArgs) -> CommandResult {
    let source = match (&args.from, &args.scenario) {
        (Some(subscription), _) => Source::Live(
            args.connection.client()?.get(&format!("{}/lab", subscription_path(subscription))).await?.json()?,
        ),
        (None, Some(scenario)) => named_or_file(scenario)?,
        (None, None) => Source::default(),
    };
    if args.say.is_empty() && !args.json && io::stdin().is_terminal() && io::stdout().is_terminal() {
        return prompt(Session::start(&source, args.seed)?);
    }
    let report = forebay_lab::converse(&Request { source, commands: args.say, seed: args.seed })?;
    print(&if args.json { serde_json::to_string(&report).map_err(CommandError::failed)? } else { transcript(&report) })
}

/// A bare word is a shipped scenario, unless only a file has that name.
fn named_or_file(scenario: &str) -> CommandResult<Source> {
    let named = Source::Scenario(scenario.into());
    if named.scenario().is_ok() || !(scenario.contains(['/', '.']) || std::path::Path::new(scenario).exists()) {
        return Ok(named);
    }
    let in_file = |fault: &dyn std::fmt::Display| CommandError::usage(harmless_lines(&format!("{scenario}: {fault}")));
    let mut text = String::new();
    let read = File::open(scenario).and_then(|file| file.take(FILE_BYTES_MAX as u64 + 1).read_to_string(&mut text));
    read.map_err(|error| in_file(&error))?;
    let source = Source::Toml(text);
    source.scenario().map_err(|error| in_file(&error))?;
    Ok(source)
}

fn transcript(report: &Report) -> String {
    let replies = report.replies.iter().map(|said| format!("> {}\n{}", said.command, said.reply));
    harmless_lines(&paragraphs(
        [report.description.clone()]
            .into_iter()
            .chain(replies)
            .chain([report.outcome.describe(), caveats(&report.caveats)]),
    ))
}

fn caveats(caveats: &[String]) -> String {
    let lines: String = caveats.iter().map(|caveat| format!("\n- {caveat}")).collect();
    if lines.is_empty() { lines } else { format!("Before you trust this run:{lines}") }
}

fn prompt(mut session: Session) -> CommandResult {
    let mut editor = rustyline::DefaultEditor::new().map_err(CommandError::failed)?;
    let mut reply = session.scenario().description.clone();
    let mut shows_run = true;
    loop {
        let run = if shows_run {
            state(&mut session).unwrap_or_else(|error| format!("{error}; try undo"))
        } else {
            String::new()
        };
        print(&harmless_lines(&paragraphs([reply, run])))?;
        let line = match editor.readline("\nlab> ") {
            Ok(line) => line,
            Err(ReadlineError::Eof | ReadlineError::Interrupted) => return Ok(()),
            Err(error) => return Err(CommandError::failed(error)),
        };
        let _ = editor.add_history_entry(&line);
        (reply, shows_run) = match line.trim().to_lowercase().as_str() {
            "quit" | "exit" | "q" => return Ok(()),
            "" => (String::new(), true),
            word => session.say(&line).map_or_else(|error| (error.to_string(), false), |reply| (reply, word != "help")),
        };
    }
}

fn state(session: &mut Session) -> Result<String, LabError> {
    let ideas = session.suggestions()?.into_iter().chain(["help".into(), "quit".into()]);
    let ideas = format!("Try: {}", ideas.collect::<Vec<_>>().join(" · "));
    Ok(paragraphs([session.outcome()?.describe(), caveats(&session.caveats()?), ideas]))
}
