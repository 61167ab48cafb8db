//! Choosing dead letters and finished events, and returning them to a subscription's backlog.
//!
//! Every action first counts its selection, which also fixes its bounds. A small one is then done before the answer.
//! Any other is stored with the subscription's feeds, and goes on in the background on whichever server attaches them.

mod letters;
mod part;
mod replay;
mod runner;
mod seek;
mod stored;

use std::sync::Arc;

use forebay_backend::clock;
use forebay_core::repair::{REPAIRS_MAX, RepairKind, RepairStatus, Room, SMALL_REPAIR, Selection, Selector};
use tokio::sync::mpsc;

pub(crate) use self::letters::LetterScan;
pub(crate) use self::part::Part;
pub(crate) use self::replay::kept_since;
pub(crate) use self::runner::supervise;
pub(crate) use self::seek::goes_back;
pub(crate) use self::stored::{statuses, stop, take_step};
use crate::compute::{self, Subject};
use crate::error::{Error, Result};
use crate::subscription::Subscription;

/// Whose turn a selection's work takes. It is not the subscription's own, so its filter is not held up.
pub(crate) fn subject(subscription: &Subscription) -> Subject {
    Subject::new("repair", &subscription.name)
}

pub(crate) async fn selector(subject: Subject, selection: &Selection) -> Result<Selector> {
    let checked = match selection.clone() {
        selection if selection.filter.is_none() => Selector::new(&selection),
        selection => compute::run_long(subject, move || Selector::new(&selection)).await,
    };
    checked.map_err(Error::Refused)
}

pub(crate) fn new_status(kind: RepairKind, rate: Option<f64>) -> RepairStatus {
    RepairStatus::new(format!("{:012x}", fastrand::u64(..1 << 48)), kind, rate, clock::now())
}

/// Carries out the counted parts of one repair. Returns how many events that takes, and the repair's status if it goes
/// on in the background.
pub(crate) async fn start(
    subscription: &Arc<Subscription>,
    parts: Vec<Part>,
    wake: &mpsc::UnboundedSender<Arc<str>>,
) -> Result<(u64, Option<RepairStatus>)> {
    let Some(whole) = forebay_core::repair::statuses(parts.iter().map(Part::repair)).pop() else {
        return Ok((0, None));
    };
    if whole.rate.is_none() && goes_at_once(subscription, whole.selected).await {
        let mut moved = 0;
        for part in parts {
            moved += part.finish_at_once().await?;
        }
        return Ok((moved, None));
    }
    if statuses(subscription).len() >= REPAIRS_MAX {
        let name = &subscription.name;
        return Err(Error::Conflict(format!("{name} runs {REPAIRS_MAX} repairs already; wait for one, or stop it")));
    }
    for part in &parts {
        stored::add(subscription, part.topic(), part.repair().clone(), wake.clone()).await?;
    }
    Ok((whole.selected, Some(whole)))
}

async fn goes_at_once(subscription: &Subscription, events: u64) -> bool {
    let stats = || subscription.view(clock::steady()).stats;
    let fits = || events <= Room::at_once(&stats(), subscription.config().settings());
    if !fits()
        && events <= SMALL_REPAIR
        && let Some(wait) = Room::undecided_for(&stats())
    {
        tokio::time::sleep(wait).await;
        // A worker with nothing to do has not been measuring the absence.
        subscription.local_feeds_steady().await;
    }
    fits()
}
