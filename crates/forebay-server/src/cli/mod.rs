//! The command line. Each command has a file with its `XArgs` and its `cmd_x`, and writes to standard output with
//! `writeln!(..)?`, so that a closed pipe ends it quietly.

mod error;
mod serve;

use std::process::ExitCode;

use clap::Parser;

pub use error::{CommandError, CommandResult};

/// Durable event delivery: keeps each subscriber's place and backlog, and delivers by HTTP push or pull.
#[derive(Debug, Parser)]
#[command(name = "forebay", version, max_term_width = 120)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Run the server
    Serve(serve::ServeArgs),
}

async fn run(command: Command) -> CommandResult {
    match command {
        Command::Serve(args) => serve::cmd_serve(args).await,
    }
}

pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    let outcome = tokio::runtime::Runtime::new().map_err(CommandError::from).and_then(|runtime| {
        let outcome = runtime.block_on(run(command));
        // A blocked read of standard input must not keep the process alive.
        runtime.shutdown_background();
        outcome
    });
    outcome.map_or_else(|error| error.report(), |()| ExitCode::SUCCESS)
}
