//! Ending a client command on SIGINT or SIGTERM.

use std::io;

use tokio::signal::unix::{SignalKind, signal};

use super::{CommandError, CommandResult};

/// Completes at the first SIGINT or SIGTERM after this call.
pub fn interrupted() -> io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// Runs a command that has no end of its own, so that a signal is its successful end.
pub async fn until_interrupted(work: impl Future<Output = CommandResult> + Send + 'static) -> CommandResult {
    let interrupted = interrupted()?;
    // On a task of its own, since a write to a full pipe blocks.
    tokio::select! {
        outcome = tokio::spawn(work) => outcome.map_err(CommandError::failed)?,
        () = interrupted => Ok(()),
    }
}
