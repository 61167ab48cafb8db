//! Group commit: the publishes that arrive during one transaction go together in the next.

use std::collections::BTreeMap;

use forebay_core::event::{NewEvent, Published};
use tokio::sync::{mpsc, oneshot};

use super::database::within_patience;
use super::log::{Appender, Incoming};
use super::shared::Shared;
use crate::{Error, Result};

/// A commit takes no further publish once it has this much.
const COMMIT_BYTES: usize = 8 * 1024 * 1024;

type Reply = oneshot::Sender<Result<Vec<Published>>>;

struct Job {
    topic: String,
    events: Vec<NewEvent>,
    reply: Reply,
}

/// One topic's part of a commit.
#[derive(Default)]
struct Part {
    events: Vec<Incoming>,
    /// Each with its count of events.
    replies: Vec<(usize, Reply)>,
}

#[derive(Clone)]
pub struct Writer(mpsc::UnboundedSender<Job>);

pub struct WriterTask(mpsc::UnboundedReceiver<Job>);

impl Writer {
    pub fn new() -> (Self, WriterTask) {
        let (sender, receiver) = mpsc::unbounded_channel();
        (Self(sender), WriterTask(receiver))
    }

    pub async fn append(&self, topic: &str, events: Vec<NewEvent>) -> Result<Vec<Published>> {
        let (reply, answer) = oneshot::channel();
        let _ = self.0.send(Job { topic: topic.into(), events, reply });
        let closed = |_| Error::Unavailable("the back end is closed".into());
        within_patience(async { answer.await.map_err(closed)? }).await
    }
}

impl WriterTask {
    pub async fn run(mut self, shared: &Shared) {
        while let Some(first) = self.0.recv().await {
            let mut parts = self.gather(first);
            if parts.is_empty() {
                continue;
            }
            let outcomes = commit(shared, &mut parts).await.unwrap_or_else(|error| vec![Err(error); parts.len()]);
            for (part, outcome) in parts.into_values().zip(outcomes) {
                let mut outcome = outcome.map(Vec::into_iter);
                for (count, reply) in part.replies {
                    let _ = reply
                        .send(outcome.as_mut().map(|all| all.take(count).collect()).map_err(|error| error.clone()));
                }
            }
        }
    }

    fn gather(&mut self, first: Job) -> BTreeMap<String, Part> {
        let (mut parts, mut bytes) = (BTreeMap::<String, Part>::new(), 0);
        let waiting = std::iter::once(first).chain(std::iter::from_fn(|| self.0.try_recv().ok()));
        // A caller that has given up was told that the outcome is unknown.
        for Job { topic, events, reply } in waiting.filter(|job| !job.reply.is_closed()) {
            bytes += events.iter().map(|event| event.body.len() + 128).sum::<usize>();
            let part = parts.entry(topic).or_default();
            part.replies.push((events.len(), reply));
            part.events.extend(events.into_iter().map(|event| Incoming { id: None, event }));
            if bytes >= COMMIT_BYTES {
                break;
            }
        }
        parts
    }
}

/// One outcome for each part.
async fn commit(shared: &Shared, parts: &mut BTreeMap<String, Part>) -> Result<Vec<Result<Vec<Published>>>> {
    let transaction = shared.database.begin().await?;
    let topics = Vec::from_iter(parts.keys().map(String::as_str));
    let (mut appender, mut outcomes) = (Appender::lock(&transaction, &shared.logs, &topics).await?, Vec::new());
    for (topic, part) in parts {
        outcomes.push(appender.append(topic, std::mem::take(&mut part.events)).await?);
    }
    // Even a commit that only locked a row would wait for a standby that is away.
    if outcomes.iter().all(Result::is_err) {
        return Ok(outcomes);
    }
    if appender.may_skip_sync() {
        transaction.batch("SET LOCAL synchronous_commit = off").await?;
    }
    let written = appender.write().await?;
    transaction.commit().await?;
    written.announce();
    Ok(outcomes)
}
