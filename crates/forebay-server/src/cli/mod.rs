//! The command line. Each command has a file with its `XArgs` and its `cmd_x`, and writes to standard output with
//! `writeln!(..)?`, so that a closed pipe ends it quietly.

mod attempts;
mod audit;
mod backup;
mod check;
mod completions;
mod connection;
mod convert;
mod demo;
mod diff;
mod dlq;
mod doctor;
mod endpoints;
mod error;
mod history_args;
mod interrupt;
mod lab;
mod logging;
#[cfg(feature = "postgres")]
mod migrate;
mod output;
mod progress;
mod publish;
#[cfg(test)]
mod reference;
mod repair;
mod schema;
mod search;
mod selection_args;
mod serve;
mod server;
mod setting_args;
mod shown_event;
mod sources;
mod status;
mod subscriptions;
mod tail;
mod telemetry;
mod text;
mod timeline;
mod tokens;
mod topics;
mod trace;
mod wait;

use std::process::ExitCode;

use clap::Parser;

use error::{CommandError, CommandResult};

/// Durable event delivery: keeps each subscriber's place and backlog, and delivers by HTTP push or pull.
#[derive(Debug, Parser)]
#[command(name = "forebay", version, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Run the server
    Serve(serve::ServeArgs),
    /// Validate the configuration without connecting, and show each setting with where it came from
    Check(check::CheckArgs),
    /// Show what the file would change on a running server, and where that would drop events
    Diff(diff::DiffArgs),
    /// Print the forebay.toml that is equivalent to another product's file
    Convert(convert::ConvertArgs),
    /// Publish an event, a file, or an event for each line
    Publish(publish::PublishArgs),
    /// Show a topic's newest events, without consuming them
    Tail(tail::TailArgs),
    /// Find a topic's events by key, time or filter
    Search(search::SearchArgs),
    /// Show what one event, or each event of a key, went through in each subscription
    Trace(trace::TraceArgs),
    /// List a subscription's recorded tries, newest first
    Attempts(attempts::AttemptsArgs),
    /// List who changed what, newest first
    Audit(audit::AuditArgs),
    /// List, show, set and delete topics
    Topics(topics::TopicsArgs),
    /// List the sources of webhooks, with what has come in
    Sources(sources::SourcesArgs),
    /// Watch and steer subscriptions
    Subscriptions(subscriptions::SubscriptionsArgs),
    /// List, show, redrive and purge dead letters
    Dlq(dlq::DlqArgs),
    /// Issue expiring tokens, such as one for a customer
    Tokens(tokens::TokensArgs),
    /// Say what broke, why, and how to fix it; exit 1 on a warning or worse
    Doctor(doctor::DoctorArgs),
    /// Wait until a topic has had an event; exit 1 at the time-out
    Wait(wait::WaitArgs),
    /// Try settings and faults on the real dispatcher, on a simulated clock
    Lab(lab::LabArgs),
    /// Run a server, a producer and flaky consumers in one process, to look at
    Demo(demo::DemoArgs),
    /// Copy a running server's embedded store to a file
    Backup(backup::BackupArgs),
    /// Copy a stopped embedded store, whole, to PostgreSQL
    #[cfg(feature = "postgres")]
    Migrate(migrate::MigrateArgs),
    /// Print the SQL of the PostgreSQL schema, with the grants for a role that may only publish
    Schema(schema::SchemaArgs),
    /// Print a shell's completion script
    Completions(completions::CompletionsArgs),
}

async fn run(command: Command) -> CommandResult {
    match command {
        Command::Serve(args) => serve::cmd_serve(args).await,
        Command::Check(args) => check::cmd_check(args).await,
        Command::Diff(args) => diff::cmd_diff(args).await,
        Command::Convert(args) => convert::cmd_convert(args).await,
        Command::Publish(args) => publish::cmd_publish(args).await,
        Command::Tail(args) => tail::cmd_tail(args).await,
        Command::Search(args) => search::cmd_search(args).await,
        Command::Trace(args) => trace::cmd_trace(args).await,
        Command::Attempts(args) => attempts::cmd_attempts(args).await,
        Command::Audit(args) => audit::cmd_audit(args).await,
        Command::Topics(args) => topics::cmd_topics(args).await,
        Command::Sources(args) => sources::cmd_sources(args).await,
        Command::Subscriptions(args) => subscriptions::cmd_subscriptions(args).await,
        Command::Dlq(args) => dlq::cmd_dlq(args).await,
        Command::Tokens(args) => tokens::cmd_tokens(args).await,
        Command::Doctor(args) => doctor::cmd_doctor(args).await,
        Command::Wait(args) => wait::cmd_wait(args).await,
        Command::Lab(args) => lab::cmd_lab(args).await,
        Command::Demo(args) => demo::cmd_demo(args).await,
        Command::Backup(args) => backup::cmd_backup(args).await,
        #[cfg(feature = "postgres")]
        Command::Migrate(args) => migrate::cmd_migrate(args).await,
        Command::Schema(args) => schema::cmd_schema(args),
        Command::Completions(args) => completions::cmd_completions(args),
    }
}

pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    let outcome = runtime().map_err(CommandError::from).and_then(|runtime| {
        let outcome = runtime.block_on(run(command));
        // A blocked read of standard input must not keep the process alive.
        runtime.shutdown_background();
        outcome
    });
    outcome.map_or_else(|error| error.report(), |()| ExitCode::SUCCESS)
}

/// Leaves one processor to the store's writer. On two, a second worker mostly trades tasks and wake-ups with the first.
fn runtime() -> std::io::Result<tokio::runtime::Runtime> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    if std::env::var_os("TOKIO_WORKER_THREADS").is_none() {
        builder.worker_threads(std::thread::available_parallelism().map_or(1, |count| (count.get() - 1).max(1)));
    }
    builder.enable_all().build()
}
