//! The server's log, on standard error.

use std::io::{self, IsTerminal};

use tracing_subscriber::EnvFilter;

use super::{CommandError, CommandResult};
use crate::compat::bunny;

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum LogFormat {
    /// For people
    Text,
    /// One object a line
    Json,
    #[value(skip)]
    Pino,
}

#[derive(Debug, clap::Args)]
pub struct LogArgs {
    /// The form of the log, which goes to standard error [default: text]
    #[arg(long, env = "FOREBAY_LOG_FORMAT", value_name = "FORMAT", ignore_case = true)]
    log_format: Option<LogFormat>,
    /// error, warn, info, debug or trace; or a list such as "info,forebay_backend=debug" [default: info]
    #[arg(long, env = "FOREBAY_LOG", value_name = "LEVEL", value_parser = parse_filter)]
    log_level: Option<String>,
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
        self.start_or("info", LogFormat::Text)
    }

    /// Bunny's variables apply where Forebay's own flags and variables are silent.
    pub fn start_as_bunny(&self, log: bunny::Log) -> CommandResult {
        self.start_or(&log.level, if log.pretty { LogFormat::Text } else { LogFormat::Pino })
    }

    fn start_or(&self, level: &str, format: LogFormat) -> CommandResult {
        // Reporting a closed standard error on standard error would panic.
        let log = tracing_subscriber::fmt().with_writer(io::stderr).log_internal_errors(false);
        // lapin logs as an error each refusal that the RabbitMQ back end expects, or reports itself.
        let log =
            log.with_env_filter(format!("lapin=off,opentelemetry=warn,{}", self.log_level.as_deref().unwrap_or(level)));
        let started = match self.log_format.unwrap_or(format) {
            LogFormat::Pino => log.event_format(bunny::PinoFormat).try_init(),
            LogFormat::Json => log.json().flatten_event(true).try_init(),
            LogFormat::Text => {
                let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
                log.with_ansi(colour).with_target(false).try_init()
            }
        };
        started.map_err(CommandError::failed)
    }
}
