//! Storing a request's changes, by the rules of [`forebay_core::feed_state`].

use forebay_core::feed::{Change, EventRef};
use forebay_core::feed_state::ranks_named;
use forebay_core::ledger::Loss;

use super::letters::{self, NewLetter};
use super::record::FeedRecord;
use super::together::Groups;
use super::{dispositions, shelf};
use crate::Result;
use crate::postgres::database::Database;

/// Finishing open events, the usual case, touches only the feed's own row.
fn is_only_progress(change: &Change) -> bool {
    matches!(change, Change::Finish { event_ref: EventRef { row: None, copy: None, .. }, disposition }
        if !dispositions::is_recorded(*disposition))
}

/// With `groups`, mere progress shares a statement with that of other feeds. After an error, `feed` is half changed.
pub async fn commit(
    database: &Database,
    groups: Option<&Groups>,
    feed: &mut FeedRecord,
    changes: &[Change],
    losses: Vec<Loss>,
) -> Result<()> {
    if losses.is_empty() && changes.iter().all(is_only_progress) {
        feed.state.apply(changes, Vec::new())?;
        return match groups {
            Some(groups) => groups.save_progress(database, feed).await,
            None => feed.save_progress(database).await,
        };
    }
    losses.into_iter().for_each(|loss| feed.losses.record(loss));
    let (transaction, ranks) = (database.begin().await?, Vec::from_iter(ranks_named(changes)));
    let ((), deleted) =
        tokio::try_join!(biased; feed.lock_again(&transaction), shelf::delete(&transaction, feed.shelf_id, &ranks))?;
    let writes = feed.state.apply(changes, deleted)?;
    let numbered = (feed.last_letter + 1..).zip(&writes.dead_letters);
    let dead = Vec::from_iter(numbered.map(|(number, &(seq, letter))| NewLetter { number, seq, letter }));
    feed.last_letter += dead.len() as u64;
    tokio::try_join!(
        shelf::insert(&transaction, feed.shelf_id, &writes.rows),
        letters::delete(&transaction, feed.shelf_id, &writes.unused_copies),
        letters::insert(&transaction, feed.id, &dead),
    )?;
    dispositions::add(&transaction, feed, writes.finished).await?;
    feed.save(&transaction).await?;
    transaction.commit().await
}
