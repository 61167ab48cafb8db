//! How a command fails, and the one place where that is printed.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use crate::config::ConfigError;

pub type CommandResult<T = ()> = Result<T, CommandError>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Kind {
    Failed,
    Usage,
    /// Whoever read the output has stopped reading, as `head` does.
    ClosedPipe,
}

#[derive(Debug)]
pub struct CommandError {
    kind: Kind,
    message: String,
    hint: Option<String>,
}

impl CommandError {
    /// The work could not be done: exit status 1.
    pub fn failed(message: impl Display) -> Self {
        Self { kind: Kind::Failed, message: message.to_string(), hint: None }
    }

    /// Bad usage or bad configuration: exit status 2.
    pub fn usage(message: impl Display) -> Self {
        Self { kind: Kind::Usage, ..Self::failed(message) }
    }

    /// Exit status 1, when the command's own output has already said why.
    pub fn silent() -> Self {
        Self::failed("")
    }

    /// Adds what to try next.
    pub fn hint(self, hint: impl Display) -> Self {
        Self { hint: Some(hint.to_string()), ..self }
    }

    pub(super) fn report(&self) -> ExitCode {
        // If stderr is closed too, the exit status is all that is left.
        let mut stderr = io::stderr().lock();
        if !self.message.is_empty() {
            let _ = writeln!(stderr, "error: {}", self.message.trim_end());
        }
        if let Some(hint) = &self.hint {
            let _ = writeln!(stderr, "hint: {hint}");
        }
        match self.kind {
            Kind::ClosedPipe => ExitCode::SUCCESS,
            Kind::Failed => ExitCode::from(1),
            Kind::Usage => ExitCode::from(2),
        }
    }
}

impl From<io::Error> for CommandError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::BrokenPipe => Self { kind: Kind::ClosedPipe, ..Self::silent() },
            _ => Self::failed(error),
        }
    }
}

impl From<forebay::Error> for CommandError {
    fn from(error: forebay::Error) -> Self {
        match error {
            forebay::Error::Settings(_) => Self::usage(error),
            _ => Self::failed(error),
        }
    }
}

impl From<ConfigError> for CommandError {
    fn from(error: ConfigError) -> Self {
        Self::usage(error)
    }
}
