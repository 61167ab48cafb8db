//! `--lines`: one batch at a time, so that events keep their order and a failure has an exact place.

use std::sync::atomic::Ordering;
use std::time::Duration;

use indicatif::ProgressBar;
use tokio::sync::mpsc;

use super::entry::EventArgs;
use super::lines::{self, BadLine, Chunk, Line};
use super::shape::{DOCUMENT_HINT, NonJson, Oddities};
use super::{Input, Publisher};
use crate::cli::connection::advice;
use crate::cli::interrupt::interrupted;
use crate::cli::output::{print, remark};
use crate::cli::progress::style;
use crate::cli::text::{counted, harmless};
use crate::cli::{CommandError, CommandResult};
use crate::client::ClientError;

/// A batch takes in waiting chunks until it is this large.
const BATCH_LINES: usize = 2000;
const BATCH_BYTES: usize = 2 * 1024 * 1024;
/// A quicker job shows no progress bar.
const QUIET_START: Duration = Duration::from_millis(300);
/// How long to go on counting the lines of a pipe that has been refused, since it may never end.
const COUNTING_TIME: Duration = Duration::from_secs(5);

enum Stop {
    BadLine { number: u64, cause: String, hint: Option<&'static str> },
    Failed(ClientError),
    Interrupted,
}

struct Upload<'a> {
    publisher: &'a Publisher,
    bar: ProgressBar,
    stored: u64,
    keyless: u64,
    oddities: Oddities,
    is_pipe: bool,
    /// The first and last line of the request that is under way, or that failed.
    sending: Option<(u64, u64)>,
}

pub async fn publish(
    publisher: &Publisher,
    input: Input,
    event: EventArgs,
    non_json: Option<NonJson>,
) -> CommandResult {
    let interrupted = interrupted()?;
    let oddities = Oddities::new(non_json.is_some() || event.states_json() == Some(true));
    let non_json = non_json.or((event.states_json() == Some(false)).then_some(NonJson::Allow));
    let (bar, is_pipe) = (progress_bar(input.bytes), input.bytes.is_none());
    let mut upload = Upload { publisher, bar, stored: 0, keyless: 0, oddities, is_pipe, sending: None };
    let outcome = tokio::select! {
        outcome = upload.run(lines::read(input, event.clone(), non_json)) => outcome,
        () = interrupted => Err(Stop::Interrupted),
    };
    upload.bar.finish_and_clear();
    if upload.keyless > 0 {
        remark(&format!("warning: {} had no {}, and so no key", counted(upload.keyless, "line"), event.key_field()));
    }
    if non_json != Some(NonJson::Allow) {
        upload.oddities.warnings(outcome.is_ok()).for_each(|warning| remark(&format!("warning: {warning}")));
    }
    outcome.map_err(|stop| upload.explain(stop, event.idempotency_key.is_some()))?;
    print(&format!("Published {} to {}.", counted(upload.stored, "event"), publisher.topic))
}

fn progress_bar(bytes: Option<u64>) -> ProgressBar {
    let (bar, template) = match bytes {
        Some(bytes) => (ProgressBar::new(bytes), "{wide_bar} {percent:>3}%  {msg}, {eta} left"),
        None => (ProgressBar::no_length(), "{spinner} {msg}, {bytes}"),
    };
    bar.with_style(style(template))
}

impl Upload<'_> {
    async fn run(&mut self, mut chunks: mpsc::Receiver<Chunk>) -> Result<(), Stop> {
        let mut batch = Vec::new();
        while let Some(chunk) = chunks.recv().await {
            let bad_line = chunk.map(|lines| batch.extend(lines)).err();
            let bytes: usize = batch.iter().map(|line| line.entry.json.get().len()).sum();
            if bad_line.is_some() || chunks.is_empty() || batch.len() >= BATCH_LINES || bytes >= BATCH_BYTES {
                self.store(&std::mem::take(&mut batch)).await.map_err(Stop::Failed)?;
            }
            if let Some(bad_line) = bad_line {
                return Err(self.stop_at(bad_line, chunks).await);
            }
        }
        Ok(())
    }

    async fn stop_at(&self, bad_line: BadLine, mut rest: mpsc::Receiver<Chunk>) -> Stop {
        match bad_line {
            BadLine::Unreadable { number, cause } => Stop::BadLine { number, cause, hint: None },
            BadLine::NotJson { number, opens_document, count } => {
                let limit = if self.is_pipe { COUNTING_TIME } else { Duration::MAX };
                let extent = if tokio::time::timeout(limit, rest.recv()).await.is_ok() { "in all" } else { "so far" };
                let what = if opens_document { "opens JSON that spans several lines" } else { "is not JSON" };
                let count = counted(count.load(Ordering::Relaxed), "line");
                let cause = format!("it {what}; {count} {extent} cannot be read as JSON");
                Stop::BadLine { number, cause, hint: opens_document.then_some(DOCUMENT_HINT) }
            }
        }
    }

    /// Halves a batch that is refused for its content, until what fits is stored or one line is to blame.
    async fn store(&mut self, mut lines: &[Line]) -> Result<(), ClientError> {
        let mut size = lines.len();
        while let Some(part @ ([first, .., last] | [first @ last])) = lines.chunks(size.max(1)).next() {
            self.sending = Some((first.number, last.number));
            match self.publisher.store(&part.iter().map(|line| &*line.entry.json).collect::<Vec<_>>()).await {
                Ok(_) => {
                    self.count(part, last.offset);
                    lines = &lines[part.len()..];
                }
                Err(error) if part.len() > 1 && blames_content(&error) => size = part.len() / 2,
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    fn count(&mut self, stored: &[Line], offset: u64) {
        self.sending = None;
        self.stored += stored.len() as u64;
        self.keyless += stored.iter().filter(|line| line.entry.lacks_key).count() as u64;
        stored.iter().for_each(|line| self.oddities.add(line.number, line.shape));
        if self.bar.elapsed() > QUIET_START {
            self.bar.set_message(counted(self.stored, "event"));
            self.bar.set_position(offset);
        }
    }

    fn explain(&self, stop: Stop, idempotent: bool) -> CommandError {
        let (first, last) = self.sending.unwrap_or_default();
        let (cause, in_doubt, advice) = match &stop {
            Stop::BadLine { number, cause, hint } => (format!("line {number}: {cause}"), false, *hint),
            Stop::Failed(error) => (format!("line {first}: {error}"), may_have_stored(error), advice(error)),
            Stop::Interrupted => ("interrupted".into(), self.sending.is_some(), None),
        };
        let rest = match in_doubt {
            true if first == last => format!("line {first} may have been, and no later one was"),
            true => format!("lines {first} to {last} may have been, and no later one was"),
            false => "the rest was not".into(),
        };
        let stored =
            format!("{} {} stored", counted(self.stored, "line"), if self.stored == 1 { "was" } else { "were" });
        let again = idempotent.then_some("running the same command again stores only what is missing");
        let failure = CommandError::failed(format!("{}\n{stored}; {rest}", harmless(&cause)));
        advice.or(again).into_iter().fold(failure, CommandError::hint)
    }
}

fn blames_content(error: &ClientError) -> bool {
    error.status().is_some_and(|status| matches!(status.as_u16(), 400 | 413 | 422))
}

fn may_have_stored(error: &ClientError) -> bool {
    match error {
        ClientError::Unreachable { .. } => false,
        ClientError::Refused { status, .. } => status.is_server_error() && status.as_u16() != 507,
        ClientError::Broken { .. } | ClientError::Foreign { .. } => true,
    }
}
