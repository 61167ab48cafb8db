//! `forebay serve`.

use super::CommandResult;

#[derive(Debug, clap::Args)]
pub struct ServeArgs {}

pub async fn cmd_serve(_args: ServeArgs) -> CommandResult {
    todo!()
}
