//! The server's log, on standard error.

use std::io::{self, IsTerminal};

use tracing_subscriber::EnvFilter;

use super::{CommandError, CommandResult};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    /// For people
    Text,
    /// One object a line
    Json,
}

#[derive(Debug, clap::Args)]
pub struct LogArgs {
    /// The form of the log, which goes to standard error
    #[arg(long, env = "FOREBAY_LOG_FORMAT", value_name = "FORMAT", default_value = "text", ignore_case = true)]
    log_format: Format,
    /// error, warn, info, debug or trace; or a list such as "info,forebay_backend=debug"
    #[arg(long, env = "FOREBAY_LOG", value_name = "LEVEL", default_value = "info", value_parser = parse_filter)]
    log_level: String,
}

fn parse_filter(text: &str) -> Result<String, String> {
    // The filter takes any lone word for a module's name, so a misspelt level would silence the log.
    let is_level = |word: &str| word.parse::<tracing::level_filters::LevelFilter>().is_ok();
    if let Some(word) = text.split(',').find(|part| !part.contains('=') && !is_level(part)) {
        return Err(format!("{word:?} is not one of off, error, warn, info, debug and trace"));
    }
    EnvFilter::try_new(text).map(|_| text.into()).map_err(|error| error.to_string())
}

impl LogArgs {
    pub fn start(&self) -> CommandResult {
        // Reporting a closed standard error on standard error would panic.
        let log = tracing_subscriber::fmt().with_writer(io::stderr).log_internal_errors(false);
        let log = log.with_env_filter(EnvFilter::new(&self.log_level));
        let started = match self.log_format {
            Format::Json => log.json().flatten_event(true).try_init(),
            Format::Text => {
                let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
                log.with_ansi(colour).with_target(false).try_init()
            }
        };
        started.map_err(CommandError::failed)
    }
}
