//! A feed's row in `feeds`, and its notes: all that is stored of it, apart from its shelf and dead letters.

use std::ops::Range;
use std::sync::Arc;

use forebay_core::dispatcher::Size;
use forebay_core::feed::{LogPosition, Seq, Unfinished};
use forebay_core::feed_state::FeedState;
use forebay_core::ledger::{Losses, Tally};
use forebay_core::repair::Repair;
use serde::{Deserialize, Serialize};

use super::shelf::{self, Least};
use crate::error::damaged;
use crate::postgres::database::{Columns, Sql, Transaction, each, signed};
use crate::postgres::log::head::StoredPosition;
use crate::postgres::log::{Head, unique_number};
use crate::{Error, Result};

pub const LOSSES: &str = "losses";
pub const REPAIRS: &str = "repairs";

/// The `progress` column. [`FeedRecord`] describes the fields.
#[derive(Serialize, Deserialize)]
struct StoredProgress {
    id: i64,
    shelf: i64,
    origin: Seq,
    #[serde(with = "StoredPosition")]
    cursor: LogPosition,
    /// The first `seq` of each range, and the one past its last.
    open: Vec<(Seq, Seq)>,
    open_copies: Vec<StoredCopies>,
    tally: Tally,
    /// Events, bytes, delayed and tried.
    shelved: [u64; 4],
    seal: Option<Seal>,
    letters: u64,
    new_dispositions: usize,
}

impl StoredProgress {
    /// The sizes of open events are not stored, so each counts as the log's mean.
    fn backlog(&self, head: &Head) -> Size {
        let (end, [events, bytes, ..]) = (self.seal.map_or(head.end, |seal| seal.end), self.shelved);
        let copies = self.open_copies.iter().map(|(copies, _)| copies.end - copies.start);
        let open: u64 = self.open.iter().map(|(start, end)| end - start).chain(copies).sum();
        Size {
            events: events + open + end.seq.saturating_sub(self.cursor.seq),
            bytes: bytes + open * (head.bytes() / head.events().max(1)) + end.bytes.saturating_sub(self.cursor.bytes),
        }
    }
}

/// A range of [`FeedState::open_copies`].
type StoredCopies = (Range<u64>, Option<(u64, Seq, u64)>);

/// The log's extent when the subscription left the topic.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Seal {
    #[serde(with = "StoredPosition")]
    pub end: LogPosition,
    pub last_delayed: Seq,
}

/// What must still hold for a write, beside the attachment.
#[derive(Clone, Copy, Default)]
pub struct Fence {
    /// The database has undone no commit since the feed was attached.
    pub run: Option<i64>,
    /// The subscription has had no other owner.
    pub epoch: Option<i64>,
}

#[derive(Default)]
pub struct FeedRecord {
    pub topic: String,
    pub subscription: String,
    /// The `owner` of its dead letters, dispositions and notes.
    pub id: i64,
    /// The `owner` of its shelf's rows, and of the copies that they need.
    pub shelf_id: i64,
    /// Changes with each write, so that whoever has read an earlier state cannot write.
    pub attachment: i64,
    pub fence: Fence,
    pub state: FeedState,
    /// The first event that the subscription has ever been given.
    pub origin: Seq,
    pub seal: Option<Seal>,
    /// The number of its last dead letter or copy.
    pub last_letter: u64,
    /// The ranges of dispositions that were written since the oldest were last deleted.
    pub new_dispositions: usize,
    pub losses: Losses,
    pub repairs: Arc<[Repair]>,
    /// The notes as they are stored.
    stored_losses: Losses,
    stored_repairs: Arc<[Repair]>,
    /// Not stored: see [`Self::measure_shelf`].
    pub least: Least,
}

impl FeedRecord {
    /// Locks a feed, after making it at `cursor` if there is none.
    pub async fn create(
        transaction: &Transaction,
        topic: &str,
        subscription: &str,
        cursor: LogPosition,
    ) -> Result<Self> {
        insert(transaction, topic, &[(subscription, cursor)]).await?;
        Self::lock(transaction, topic, subscription).await?.ok_or_else(ended)
    }

    pub async fn lock(transaction: &Transaction, topic: &str, subscription: &str) -> Result<Option<Self>> {
        let select =
            "SELECT attachment, progress FROM {schema}.feeds WHERE topic = $1 AND subscription = $2 FOR UPDATE";
        let Some(row) = transaction.query_opt(select, &[&topic, &subscription]).await? else { return Ok(None) };
        let mut record = Self::decode(topic, subscription, row.column(0)?, row.column(1)?)?;
        for note in
            transaction.query("SELECT kind, value FROM {schema}.feed_notes WHERE owner = $1", &[&record.id]).await?
        {
            record.take_note(note.column(0)?, note.column(1)?)?;
        }
        Ok(Some(record))
    }

    /// Without its notes.
    pub fn decode(topic: &str, subscription: &str, attachment: i64, progress: &[u8]) -> Result<Self> {
        let stored: StoredProgress = serde_json::from_slice(progress).map_err(damaged)?;
        let ([events, bytes, delayed, tried], repairs) = (stored.shelved, Arc::<[Repair]>::default());
        Ok(Self {
            topic: topic.into(),
            subscription: subscription.into(),
            id: stored.id,
            shelf_id: stored.shelf,
            attachment,
            state: FeedState {
                cursor: stored.cursor,
                open: stored.open.into_iter().map(|(start, end)| start..end).collect(),
                open_copies: stored.open_copies.into_iter().collect(),
                tally: stored.tally,
                shelved: Unfinished { events, bytes, delayed, tried },
            },
            origin: stored.origin,
            seal: stored.seal,
            last_letter: stored.letters,
            new_dispositions: stored.new_dispositions,
            stored_repairs: repairs.clone(),
            repairs,
            ..Self::default()
        })
    }

    pub fn take_note(&mut self, kind: &str, value: &[u8]) -> Result<()> {
        match kind {
            LOSSES => self.losses = serde_json::from_slice(value).map_err(damaged)?,
            REPAIRS => self.repairs = serde_json::from_slice(value).map_err(damaged)?,
            _ => {}
        }
        (self.stored_losses, self.stored_repairs) = (self.losses.clone(), self.repairs.clone());
        Ok(())
    }

    /// Locks the row of a feed that is attached.
    pub async fn lock_again(&self, transaction: &Transaction) -> Result<()> {
        let select = "SELECT FROM {schema}.feeds WHERE topic = $1 AND subscription = $2 AND attachment = $3 FOR UPDATE";
        let locked = transaction.execute(select, &[&self.topic, &self.subscription, &self.attachment]).await?;
        if locked == 1 { Ok(()) } else { Err(self.refusal(transaction).await) }
    }

    /// Ends the feed's present attachment, if it has one.
    pub async fn reattach(&mut self, transaction: &Transaction) -> Result<()> {
        self.attachment = unique_number();
        let update = "UPDATE {schema}.feeds SET attachment = $3 WHERE topic = $1 AND subscription = $2";
        transaction.execute(update, &[&self.topic, &self.subscription, &self.attachment]).await.map(drop)
    }

    /// Where the log ends for this feed.
    pub fn end(&self, log_end: LogPosition) -> LogPosition {
        self.seal.map_or(log_end, |seal| seal.end)
    }

    /// Must come between a change to the shelf, or the loading of the record, and the next save.
    pub async fn measure_shelf(&mut self, sql: &dyn Sql) -> Result<()> {
        self.least =
            if self.state.shelved.events > 0 { shelf::least(sql, self.shelf_id).await? } else { Least::default() };
        Ok(())
    }

    /// Saves everything, after any change.
    pub async fn save(&mut self, transaction: &Transaction) -> Result<()> {
        if self.losses.records() != self.stored_losses.records() {
            self.save_note(transaction, LOSSES, serde_json::to_vec(&self.losses).map_err(damaged)?).await?;
            self.stored_losses = self.losses.clone();
        }
        if !Arc::ptr_eq(&self.repairs, &self.stored_repairs) {
            self.save_note(transaction, REPAIRS, serde_json::to_vec(&self.repairs).map_err(damaged)?).await?;
            self.stored_repairs = self.repairs.clone();
        }
        self.measure_shelf(transaction).await?;
        self.save_progress(transaction).await
    }

    /// One statement, which is enough when only open events have been finished.
    pub async fn save_progress(&mut self, sql: &dyn Sql) -> Result<()> {
        let update = "UPDATE {schema}.feeds SET attachment = $3 + 1, floor = $4, progress = $5
            WHERE topic = $1 AND subscription = $2 AND attachment = $3 AND ($6 IS NULL OR {run} = $6)
            AND ($7 IS NULL OR EXISTS (SELECT FROM {schema}.leases WHERE subscription = $2 AND epoch = $7 AND holder IS NOT NULL))
            RETURNING set_config('synchronous_commit', 'on', true)";
        let (Fence { run, epoch }, floor, progress) = (self.fence, self.floor(), self.progress()?);
        let saved = sql
            .query(update, &[&self.topic, &self.subscription, &self.attachment, &floor, &progress, &run, &epoch])
            .await?;
        if saved.is_empty() {
            return Err(self.refusal(sql).await);
        }
        self.attachment += 1;
        Ok(())
    }

    /// The first event that it needs. A sealed feed that has finished everything needs nothing of the log.
    pub fn floor(&self) -> Option<i64> {
        let floor = self.state.first_needed(self.least.seq);
        self.seal.is_none_or(|seal| floor < seal.end.seq).then_some(signed(floor))
    }

    async fn refusal(&self, sql: &dyn Sql) -> Error {
        check_epoch(sql, &self.subscription, self.fence.epoch).await.err().unwrap_or_else(ended)
    }

    async fn save_note(&self, transaction: &Transaction, kind: &str, value: Vec<u8>) -> Result<()> {
        let upsert =
            "INSERT INTO {schema}.feed_notes VALUES ($1, $2, $3) ON CONFLICT (owner, kind) DO UPDATE SET value = $3";
        transaction.execute(upsert, &[&self.id, &kind, &value]).await.map(drop)
    }

    pub fn progress(&self) -> Result<Vec<u8>> {
        let FeedState { cursor, ref open, ref open_copies, tally, shelved } = self.state;
        let Self { id, shelf_id: shelf, origin, seal, last_letter: letters, new_dispositions, .. } = *self;
        let open = open.iter().map(|seqs| (seqs.start, seqs.end)).collect();
        let open_copies = open_copies.clone().into_iter().collect();
        let shelved = [shelved.events, shelved.bytes, shelved.delayed, shelved.tried];
        let stored = StoredProgress {
            id,
            shelf,
            origin,
            cursor,
            open,
            open_copies,
            tally,
            shelved,
            seal,
            letters,
            new_dispositions,
        };
        serde_json::to_vec(&stored).map_err(damaged)
    }
}

fn ended() -> Error {
    let why = "the subscription has been attached afresh, it or its topic deleted, or PostgreSQL restarted";
    Error::Unavailable(why.into())
}

/// Fails if the lease of this epoch has been given up or taken over.
pub async fn check_epoch(sql: &dyn Sql, subscription: &str, epoch: Option<i64>) -> Result<()> {
    let select = "SELECT FROM {schema}.leases WHERE subscription = $1 AND epoch = $2 AND holder IS NOT NULL";
    if epoch.is_none() || sql.execute(select, &[&subscription, &epoch]).await? == 1 {
        Ok(())
    } else {
        Err(Error::Fenced)
    }
}

/// Has the rows of these owners deleted in the background.
pub async fn abandon(transaction: &Transaction, owners: &[i64]) -> Result<()> {
    transaction
        .execute("INSERT INTO {schema}.abandoned SELECT unnest($1) ON CONFLICT DO NOTHING", &[&owners])
        .await
        .map(drop)
}

/// Deletes a subscription's feed on one topic, or on all.
pub async fn delete(transaction: &Transaction, subscription: &str, topic: Option<&str>) -> Result<()> {
    let delete = "DELETE FROM {schema}.feeds WHERE subscription = $1 AND ($2 IS NULL OR topic = $2) RETURNING progress";
    let mut owners = Vec::new();
    for row in transaction.query(delete, &[&subscription, &topic]).await? {
        let StoredProgress { id, shelf, .. } = serde_json::from_slice(row.column(0)?).map_err(damaged)?;
        owners.extend([id, shelf]);
    }
    abandon(transaction, &owners).await
}

/// Deletes a subscription's feeds on every topic, also on those that it has left.
pub async fn delete_subscription(transaction: &Transaction, subscription: &str) -> Result<()> {
    delete(transaction, subscription, None).await
}

/// Makes those of these feeds that do not exist, each at its cursor. The caller has locked the log's head.
pub async fn insert(transaction: &Transaction, topic: &str, feeds: &[(&str, LogPosition)]) -> Result<()> {
    let progress = |&(_, cursor): &(&str, LogPosition)| {
        let (id, shelf_id, state) = (unique_number(), unique_number(), FeedState::new(cursor));
        FeedRecord { id, shelf_id, origin: cursor.seq, state, ..FeedRecord::default() }.progress()
    };
    let (names, floors) = (each(feeds, |(name, _)| *name), each(feeds, |(_, cursor)| signed(cursor.seq)));
    let progress = feeds.iter().map(progress).collect::<Result<Vec<_>>>()?;
    // Every server takes the rows in one order.
    let insert = "INSERT INTO {schema}.feeds (topic, attachment, subscription, floor, progress)
        SELECT $1, 0, * FROM unnest($2, $3, $4) ORDER BY 3 ON CONFLICT DO NOTHING";
    transaction.execute(insert, &[&topic, &names, &floors, &progress]).await.map(drop)
}

/// Each subscription's unfinished events, as last committed.
pub async fn backlogs(sql: &dyn Sql, subscriptions: &[&str]) -> Result<Vec<Size>> {
    let select = "SELECT number - 1, progress, head FROM unnest($1) WITH ORDINALITY wanted(subscription, number)
        JOIN {schema}.feeds USING (subscription) JOIN {schema}.topics ON topic = name";
    let mut backlogs = vec![Size::default(); subscriptions.len()];
    for row in sql.query(select, &[&subscriptions]).await? {
        let stored: StoredProgress = serde_json::from_slice(row.column(1)?).map_err(damaged)?;
        let head = Head::from_json(row.column(2)?)?;
        if let Some(backlog) = backlogs.get_mut(row.count(0)? as usize) {
            *backlog = *backlog + stored.backlog(&head);
        }
    }
    Ok(backlogs)
}
