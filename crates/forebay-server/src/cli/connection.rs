//! What every client command shares: how it finds the server, and how a failed request reads.

use std::path::PathBuf;

use forebay_core::names::{BadName, check_name};
use http::StatusCode;

use super::text::harmless;
use super::{CommandError, CommandResult};
use crate::client::{Client, ClientError};
use crate::config::{process_environment, variable_or_file};

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Server")]
pub struct ConnectionArgs {
    /// The server's URL. If it needs a token, set FOREBAY_TOKEN or FOREBAY_TOKEN_FILE
    #[arg(long, global = true, env = "FOREBAY_URL", hide_env_values = true, default_value = "http://127.0.0.1:4710")]
    url: String,
    /// A PEM file of certificate authorities to trust, beside the system's
    #[arg(long, global = true, env = "FOREBAY_CA_FILE", hide_env_values = true, value_name = "FILE")]
    ca_file: Option<PathBuf>,
}

impl ConnectionArgs {
    pub fn client(&self) -> CommandResult<Client> {
        // The token has no flag, since any user of the machine can read a command line.
        let token = variable_or_file("FOREBAY_TOKEN", &process_environment).map_err(CommandError::usage)?;
        let token = token.unwrap_or_default();
        let token = Some(token.trim()).filter(|token| !token.is_empty());
        Client::new(&self.url, token, self.ca_file.as_deref()).map_err(CommandError::usage)
    }
}

/// The value parser of a topic's or a subscription's name.
pub fn name(text: &str) -> Result<String, BadName> {
    check_name(text).map(|()| text.to_owned())
}

/// What to try after a failed request, where the error does not say.
pub fn advice(error: &ClientError) -> Option<&'static str> {
    match error {
        ClientError::Unreachable { cause, .. } if cause.contains("certificate") => {
            Some("to trust a private certificate authority, give --ca-file or FOREBAY_CA_FILE")
        }
        ClientError::Unreachable { .. } => {
            Some("start one with `forebay serve`, or give its URL with --url or FOREBAY_URL")
        }
        ClientError::Refused { status: StatusCode::UNAUTHORIZED, .. } => {
            Some("set FOREBAY_TOKEN to the secret of one of the server's tokens")
        }
        _ => None,
    }
}

impl From<ClientError> for CommandError {
    fn from(error: ClientError) -> Self {
        let failure = Self::failed(harmless(&error.to_string()));
        advice(&error).into_iter().fold(failure, Self::hint)
    }
}
