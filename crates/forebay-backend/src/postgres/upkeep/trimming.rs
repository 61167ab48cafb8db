//! Moving each log's first event on, and letting go of old idempotency keys. Any server may do so for a topic that it
//! has open. The space comes back when a segment is truncated.

use std::collections::HashMap;
use std::time::Duration;

use forebay_core::feed::Seq;
use forebay_core::settings::TopicSettings;
use forebay_core::time::Timestamp;
use forebay_core::trim::{TrimBounds, trim_point};
use tokio::time::Instant;

use crate::Result;
use crate::postgres::database::{Columns, Sql, each};
use crate::postgres::log::head::{self, Sighting};
use crate::postgres::log::{Head, HeadLock, Log, Reader, keys};
use crate::postgres::shared::Shared;

/// Finding a topic's floor reads all its feeds, since an index would slow every ack. So the more it has, the longer it
/// rests afterwards: by this much for each.
const REST_PER_FEED: Duration = Duration::from_micros(200);

/// For each topic, when its floor may be looked for again.
pub type Rests = HashMap<String, Instant>;

/// Says whether there is more to do at once.
pub async fn run(shared: &Shared, rests: &mut Rests) -> Result<bool> {
    let (now, mut has_more, mut over_limits) = (shared.clock.now(), false, Vec::new());
    rests.retain(|_, until| *until > Instant::now());
    for log in shared.logs.all() {
        let (head, Some(settings)) = (log.head(), log.settings()) else { continue };
        let keys_until = now - if head.exists { settings.dedup_window } else { Duration::ZERO };
        if head.oldest_key.is_some_and(|oldest| oldest <= keys_until) {
            has_more |= expire_keys(shared, &log, keys_until).await?;
        }
        if may_trim(&head, &settings, now, Some(Seq::MAX)) && !rests.contains_key(&log.name) {
            over_limits.push((log, settings));
        }
    }
    if over_limits.is_empty() {
        return Ok(has_more);
    }
    let floors = floors(&shared.database, &each(&over_limits, |(log, _)| log.name.as_str())).await?;
    let mut outcome = Ok(has_more);
    for (log, settings) in &over_limits {
        let (floor, feeds) = floors.get(&log.name).copied().unzip();
        rests.extend(feeds.map(|feeds| (log.name.clone(), Instant::now() + REST_PER_FEED * feeds)));
        // One topic that is locked or damaged must not keep the others from being trimmed.
        if may_trim(&log.head(), settings, now, floor)
            && let Err(error) = trim(shared, log, settings, now, floor).await
        {
            outcome = Err(error);
        }
    }
    outcome
}

/// Going by the head alone.
fn may_trim(head: &Head, settings: &TopicSettings, now: Timestamp, finished: Option<Seq>) -> bool {
    let bound = |is_passed| if is_passed { head.end.seq } else { head.first.seq };
    let is_old = settings.retention.zip(head.first_at).is_some_and(|(retention, first_at)| first_at < now - retention);
    let is_large = settings.max_events.is_some_and(|max| head.events() > max)
        || settings.max_bytes.is_some_and(|max| head.bytes() > max);
    trim_point(TrimBounds { past_retention: bound(is_old), over_caps: bound(is_large), finished }) > head.first.seq
}

/// For each of these topics, the first event that some subscription has not finished, and how many need any.
async fn floors(sql: &dyn Sql, topics: &[&str]) -> Result<HashMap<String, (Seq, u32)>> {
    let select = "SELECT topic, min(floor), count(*) FROM {schema}.feeds WHERE topic = ANY($1) AND floor IS NOT NULL
        GROUP BY topic";
    let rows = sql.query(select, &[&topics]).await?;
    rows.iter().map(|row| Ok((row.column(0)?, (row.count(1)?, row.count(2)?.try_into().unwrap_or(u32::MAX))))).collect()
}

async fn trim(
    shared: &Shared,
    log: &Log,
    settings: &TopicSettings,
    now: Timestamp,
    finished: Option<Seq>,
) -> Result<()> {
    let reader = Reader::latest(&shared.database, log).await?;
    let Head { first, end, .. } = reader.head;
    let past_retention =
        reader.first_at_or_after(settings.retention.map_or(Timestamp::MIN, |retention| now - retention)).await?;
    let over_bytes = reader.first_within(settings.max_bytes.unwrap_or(u64::MAX)).await?;
    let over_caps = over_bytes.max(end.seq.saturating_sub(settings.max_events.unwrap_or(u64::MAX)));
    let point = trim_point(TrimBounds { past_retention, over_caps, finished });
    if point <= first.seq {
        return Ok(());
    }
    let (position, first_at) = reader.position(point).await?;

    let transaction = shared.database.begin().await?;
    let Sighting { run, mut head, .. } = log.lock(&transaction, HeadLock::Trim).await?;
    // Since the point was found, a subscription may have been created, or moved back by a seek.
    let is_needed = floors(&transaction, &[&log.name]).await?.into_values().any(|(floor, _)| floor < point);
    if is_needed || run != reader.run || point <= head.first.seq {
        return Ok(());
    }
    (head.first, head.first_at) = match first_at {
        Some(_) => (position, first_at),
        None => Reader { sql: &transaction, log, head, run }.position(point).await?,
    };
    head::save(&transaction, &log.name, &mut head).await?;
    transaction.commit().await?;
    log.observe(run, head);
    Ok(())
}

async fn expire_keys(shared: &Shared, log: &Log, until: Timestamp) -> Result<bool> {
    let transaction = shared.database.begin().await?;
    let Sighting { run, mut head, now } = log.lock(&transaction, HeadLock::Append).await?;
    // Another server may have created the topic again.
    let window = log.settings().filter(|_| head.exists).map_or(Duration::ZERO, |settings| settings.dedup_window);
    let until = until.min(now - window);
    keys::expire(&transaction, &log.name, &mut head, until).await?;
    head::save(&transaction, &log.name, &mut head).await?;
    transaction.commit().await?;
    log.observe(run, head);
    Ok(head.oldest_key.is_some_and(|oldest| oldest <= until))
}
