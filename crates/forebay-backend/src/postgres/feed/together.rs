//! Making, reading and saving many feeds' rows in one statement: for routed feeds, which come and go with nearly every event,
//! and for those that are not attached.

use std::sync::Arc;

use forebay_core::settings::Start;

use super::record::{self, FeedRecord, Fence, LOSSES, REPAIRS};
use crate::grouped::{Call, Grouped};
use crate::postgres::database::{Columns, Database, Sql, each, signed, within_patience};
use crate::postgres::log::{HeadLock, Log};
use crate::{FeedSpec, Lease, PassOver, Result, StoredFeed};

/// The calls of one topic's feeds.
#[derive(Clone, Default)]
pub struct Groups {
    creations: Grouped<Create>,
    loads: Grouped<Load>,
    saves: Grouped<Save>,
}

impl Groups {
    /// Makes a feed, unless it exists.
    pub async fn create(&self, database: &Database, log: &Arc<Log>, spec: FeedSpec) -> Result<()> {
        within_patience(self.creations.call(Create { database: database.clone(), log: log.clone(), spec })).await
    }

    /// Reads a feed without locking it. `None` if there is none, or the lease is no longer the subscription's.
    pub async fn load(&self, database: &Database, topic: &str, spec: &FeedSpec) -> Result<Option<FeedRecord>> {
        let load = Load { database: database.clone(), topic: topic.into(), subscription: spec.subscription.clone() };
        Ok(within_patience(self.loads.call(load)).await?.and_then(|feed| under_lease(feed, spec.lease.as_deref())))
    }

    /// As [`FeedRecord::save_progress`].
    pub async fn save_progress(&self, database: &Database, feed: &mut FeedRecord) -> Result<()> {
        within_patience(async {
            if !self.saves.call(Save::of(database, feed)?).await? {
                // Alone it waits for its row's lock, or learns why it is refused.
                return feed.save_progress(database).await;
            }
            feed.attachment += 1;
            Ok(())
        })
        .await
    }
}

/// Fences a feed from [`load`] by the caller's lease, if that is the one which the database has.
fn under_lease(mut feed: FeedRecord, lease: Option<&dyn Lease>) -> Option<FeedRecord> {
    let epoch = lease.map(|lease| signed(lease.epoch()));
    let is_held = std::mem::replace(&mut feed.fence.epoch, epoch) == epoch;
    lease.is_none_or(|lease| is_held && lease.is_valid()).then_some(feed)
}

struct Create {
    database: Database,
    log: Arc<Log>,
    spec: FeedSpec,
}

impl Call for Create {
    type Output = ();

    async fn run(calls: Vec<Self>) -> Result<Vec<()>> {
        let Self { database, log, .. } = &calls[0];
        let stored = load(database, &log.name, &each(&calls, |call| call.spec.subscription.as_str())).await?;
        let new =
            Vec::from_iter(calls.iter().zip(stored).filter(|(_, feed)| feed.is_none()).map(|(call, _)| &call.spec));
        if !new.is_empty() {
            let transaction = database.begin().await?;
            let head = log.lock(&transaction, HeadLock::Position).await?.head;
            let feeds = each(&new, |spec| {
                (spec.subscription.as_str(), if spec.start == Start::Latest { head.end } else { head.first })
            });
            record::insert(&transaction, &log.name, &feeds).await?;
            transaction.commit().await?;
        }
        Ok(vec![(); calls.len()])
    }
}

struct Load {
    database: Database,
    topic: String,
    subscription: String,
}

impl Call for Load {
    type Output = Option<FeedRecord>;

    async fn run(calls: Vec<Self>) -> Result<Vec<Self::Output>> {
        load(&calls[0].database, &calls[0].topic, &each(&calls, |call| call.subscription.as_str())).await
    }
}

/// Each has the present run and lease as its fence. Of its shelf it knows only what keeps its floor where it is.
async fn load(database: &Database, topic: &str, subscriptions: &[&str]) -> Result<Vec<Option<FeedRecord>>> {
    let select = "SELECT number - 1, attachment, progress, floor, {run},
            (SELECT epoch FROM {schema}.leases WHERE subscription = wanted.name AND holder IS NOT NULL),
            (SELECT value FROM {schema}.feed_notes WHERE owner = found.id AND kind = $3),
            (SELECT value FROM {schema}.feed_notes WHERE owner = found.id AND kind = $4)
        FROM unnest($2) WITH ORDINALITY wanted(name, number), LATERAL
        (SELECT attachment, progress, floor, (convert_from(progress, 'UTF8')::json ->> 'id')::bigint AS id
            FROM {schema}.feeds WHERE topic = $1 AND subscription = wanted.name LIMIT 1) found";
    let mut feeds = each(subscriptions, |_| None);
    for row in database.query(select, &[&topic, &subscriptions, &LOSSES, &REPAIRS]).await? {
        let index = row.count(0)? as usize;
        let Some(subscription) = subscriptions.get(index) else { continue };
        let mut feed = FeedRecord::decode(topic, subscription, row.column(1)?, row.column(2)?)?;
        let floor = row.column::<Option<i64>>(3)?.map(i64::cast_unsigned);
        feed.least.seq = floor.filter(|floor| *floor < feed.state.cursor.seq);
        feed.fence = Fence { run: row.column(4)?, epoch: row.column(5)? };
        for (kind, column) in [(LOSSES, 6), (REPAIRS, 7)] {
            row.column::<Option<&[u8]>>(column)?.map_or(Ok(()), |value| feed.take_note(kind, value))?;
        }
        feeds[index] = Some(feed);
    }
    Ok(feeds)
}

struct Save {
    database: Database,
    topic: String,
    subscription: String,
    attachment: i64,
    floor: Option<i64>,
    progress: Vec<u8>,
    fence: Fence,
}

impl Save {
    fn of(database: &Database, feed: &FeedRecord) -> Result<Self> {
        Ok(Self {
            database: database.clone(),
            topic: feed.topic.clone(),
            subscription: feed.subscription.clone(),
            attachment: feed.attachment,
            floor: feed.floor(),
            progress: feed.progress()?,
            fence: feed.fence,
        })
    }
}

impl Call for Save {
    /// Whether it was saved. One whose row is locked is not, so that it holds up no other.
    type Output = bool;

    async fn run(saves: Vec<Self>) -> Result<Vec<bool>> {
        let update = "WITH allowed AS (SELECT found.ctid AS place, new.*
                FROM unnest($2, $3, $4, $5, $6, $7) WITH ORDINALITY new(name, was, floor, progress, run, epoch, number), LATERAL
                (SELECT ctid FROM {schema}.feeds WHERE topic = $1 AND subscription = new.name AND attachment = new.was
                    LIMIT 1 FOR NO KEY UPDATE SKIP LOCKED) found
                WHERE new.run = {run} AND (new.epoch IS NULL OR new.epoch =
                    (SELECT epoch FROM {schema}.leases WHERE subscription = new.name AND holder IS NOT NULL)))
            UPDATE {schema}.feeds SET attachment = was + 1, floor = allowed.floor, progress = allowed.progress FROM allowed
            WHERE feeds.ctid = ANY(ARRAY(SELECT place FROM allowed)) AND feeds.ctid = place
            RETURNING number - 1, set_config('synchronous_commit', 'on', true)";
        let (names, attachments) = (each(&saves, |it| it.subscription.as_str()), each(&saves, |it| it.attachment));
        let (floors, progress) = (each(&saves, |it| it.floor), each(&saves, |it| it.progress.as_slice()));
        let (runs, epochs) = (each(&saves, |it| it.fence.run), each(&saves, |it| it.fence.epoch));
        let Self { database, topic, .. } = &saves[0];
        let mut are_saved = vec![false; saves.len()];
        for row in database.query(update, &[topic, &names, &attachments, &floors, &progress, &runs, &epochs]).await? {
            are_saved.get_mut(row.count(0)? as usize).into_iter().for_each(|is_saved| *is_saved = true);
        }
        Ok(are_saved)
    }
}

pub async fn describe(database: &Database, topic: &str, subscriptions: &[&str]) -> Result<Vec<Option<StoredFeed>>> {
    let describe =
        |feed: FeedRecord| StoredFeed::new(&feed.state, feed.losses, feed.seal.is_some() || !feed.repairs.is_empty());
    Ok(load(database, topic, subscriptions).await?.into_iter().map(|feed| feed.map(describe)).collect())
}

pub async fn pass_over(database: &Database, log: &Log, feeds: &[PassOver]) -> Result<()> {
    let ((run, head), mut saves) = (log.seen(), Vec::new());
    let stored = load(database, &log.name, &each(feeds, |feed| &*feed.subscription)).await?;
    for (PassOver { lease, from, to, .. }, feed) in feeds.iter().zip(stored) {
        // The positions are those of the run that this server has seen.
        if let Some(mut feed) = feed.and_then(|feed| under_lease(feed, lease.as_deref()))
            && feed.fence.run == Some(run)
            && to.seq <= feed.end(head.end).seq
            && feed.state.pass_over(*from, *to)?
        {
            saves.push(Save::of(database, &feed)?);
        }
    }
    if saves.is_empty() { Ok(()) } else { Save::run(saves).await.map(drop) }
}
