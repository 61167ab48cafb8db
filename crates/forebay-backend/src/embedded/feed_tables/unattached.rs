//! Reading and moving many feeds without attaching them.

use std::collections::HashSet;
use std::sync::Arc;

use rusqlite::Connection;

use super::record::{FeedRecord, REPAIRS_KIND};
use crate::embedded::log::Log;
use crate::embedded::writer::Transaction;
use crate::{PassOver, Result, StoredFeed};

pub fn describe(db: &Connection, log: &Log, subscriptions: &[String]) -> Result<Vec<Option<StoredFeed>>> {
    let mut select = db.prepare_cached("SELECT CAST(name AS INTEGER) FROM records WHERE kind = ?")?;
    let under_repair =
        select.query_map([REPAIRS_KIND], |row| row.get(0))?.collect::<rusqlite::Result<HashSet<i64>>>()?;
    let describe = |FeedRecord { id, state, losses, seal, .. }| {
        StoredFeed::new(&state, Arc::unwrap_or_clone(losses), seal.is_some() || under_repair.contains(&id))
    };
    subscriptions.iter().map(|name| Ok(FeedRecord::load(db, log, name)?.map(describe))).collect()
}

pub fn pass_over(transaction: &mut Transaction<'_>, log: &Arc<Log>, feeds: &[PassOver]) -> Result<()> {
    let end = transaction.log(log).head.end;
    for PassOver { subscription, from, to, .. } in feeds {
        if let Some(mut feed) = FeedRecord::load(transaction.db, log, subscription)?
            && to.seq <= feed.end(end).seq
            && feed.state.pass_over(*from, *to)?
        {
            feed.save(transaction, log)?;
        }
    }
    Ok(())
}
