//! Appending events, all or none. A large batch takes several commits, so that other topics' can go between them.

use std::sync::Arc;

use forebay_core::event::{NewEvent, Published};

use super::job_queue::COMMIT_BYTES_MAX;
use super::log::{Log, StagedLog, UnfinishedBatch};
use super::writer::{HeldLock, JobCost, Transaction, Writer};
use crate::{Error, Result};

pub async fn append(writer: &Writer, log: &Arc<Log>, events: Vec<NewEvent>) -> Result<Vec<Published>> {
    let bytes = events.iter().map(stored_size).sum();
    if bytes > 2 * COMMIT_BYTES_MAX && events.len() > 1 {
        return append_in_parts(writer, log, events).await;
    }
    let appending = Arc::clone(&log.append_lock).read_owned().await;
    write(writer, log, Some(appending), bytes, move |staged| {
        staged.discard_unfinished_batch()?;
        events.iter().map(|event| staged.append(event)).collect()
    })
    .await
}

async fn append_in_parts(writer: &Writer, log: &Arc<Log>, events: Vec<NewEvent>) -> Result<Vec<Published>> {
    let appending = Arc::new(Arc::clone(&log.append_lock).write_owned().await);
    // All of them are kept to the end: their memory is counted until the last is dropped.
    let events = Arc::new(events);
    let (mut published, mut unfinished) = (Vec::with_capacity(events.len()), None::<UnfinishedBatch>);
    while published.len() < events.len() {
        let (mut part, mut bytes) = (published.len()..published.len(), 0);
        while part.end < events.len() && bytes < COMMIT_BYTES_MAX {
            bytes += stored_size(&events[part.end]);
            part.end += 1;
        }
        let (events, appending) = (Arc::clone(&events), Arc::clone(&appending));
        let append_part = move |staged: &mut StagedLog<'_>| {
            let _appending = &appending;
            staged.append_part(&events[part.clone()], unfinished, part.end == events.len())
        };
        let (ids, so_far) = write(writer, log, None, bytes, append_part).await?;
        published.extend(ids);
        unfinished = Some(so_far);
    }
    Ok(published)
}

async fn write<T: Send + 'static>(
    writer: &Writer,
    log: &Arc<Log>,
    lock: HeldLock,
    bytes: usize,
    work: impl Fn(&mut StagedLog<'_>) -> Result<T> + Send + 'static,
) -> Result<T> {
    let (cost, log) = (JobCost { sync: !log.settings().unsynced, bytes }, Arc::clone(log));
    // A refusal is the job's output, not its failure, which would undo the rest of the commit.
    let job = move |transaction: &mut Transaction<'_>| {
        if !transaction.log(&log).head.exists {
            return Ok(Err(Error::NotFound(format!("the topic {} has been deleted", log.name))));
        }
        if let Err(full) = transaction.admit(bytes) {
            return Ok(Err(full));
        }
        work(transaction.log(&log)).map(Ok)
    };
    writer.write_holding(lock, cost, job).await?
}

/// About what an event takes on disk.
fn stored_size(event: &NewEvent) -> usize {
    let attributes: usize = event.attributes.iter().map(|(name, value)| name.len() + value.len() + 4).sum();
    let keys =
        event.key.as_ref().map_or(0, |key| key.len()) + event.idempotency_key.as_ref().map_or(0, |key| key.len() + 48);
    event.body.len() + attributes + keys + event.content_type.as_ref().map_or(0, |text| text.len()) + 16
}
