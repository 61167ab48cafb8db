//! Changing a feed's stored repairs. Each change is made with the feed in hand, so none can overtake another.

use std::sync::Arc;

use forebay_backend::RepairStep;
use forebay_core::repair::{self, Repair, RepairStatus, StepVerdict};
use tokio::sync::mpsc;

use crate::error::{Error, Result};
use crate::subscription::{Message, Subscription};
use crate::topic::Topic;

/// Each feed's parts, as last seen. Another server's are no business of this one.
pub(super) fn parts(subscription: &Subscription) -> Vec<(Arc<Topic>, Arc<[Repair]>)> {
    let Some(list) = subscription.repairs() else { return Vec::new() };
    let config = subscription.brief_config();
    let of = |topic: &Arc<Topic>| list.of(&topic.name).map(|parts| (topic.clone(), parts));
    config.all_topics().filter_map(of).filter(|_| subscription.owner_elsewhere().is_none()).collect()
}

pub(crate) fn statuses(subscription: &Subscription) -> Vec<RepairStatus> {
    repair::statuses(parts(subscription).iter().flat_map(|(_, parts)| parts.iter()))
}

/// Takes a step that belongs to no stored repair. Returns how many events it moved, once the ledger shows them.
pub(crate) async fn take_step(subscription: &Subscription, topic: &Topic, step: RepairStep) -> Result<u64> {
    let moved = subscription.with_feed(topic, |feed| feed.repair(step, None)).await;
    refresh(subscription, topic, moved).await
}

pub(super) async fn add(
    subscription: &Subscription,
    topic: &Topic,
    part: Repair,
    wake: mpsc::UnboundedSender<Arc<str>>,
) -> Result<()> {
    let add = move |parts: &mut Vec<Repair>| {
        parts.push(part);
        Ok(Some(RepairStep::None))
    };
    // From within the change, so that it runs even if the caller has stopped waiting.
    let name = subscription.name.clone();
    change(subscription, topic, add, move || drop(wake.send(name))).await
}

/// Takes a step and stores the part as it stands after it, unless the repair has been stopped meanwhile. It fails if
/// the stored part is no longer as `before`, so that the runner loads it again.
pub(super) async fn advance(
    subscription: &Subscription,
    topic: &Topic,
    step: RepairStep,
    before: Repair,
    after: Repair,
) -> Result<()> {
    let replace = move |parts: &mut Vec<Repair>| match repair::judge_step(parts, &before) {
        StepVerdict::Take(index) => {
            parts[index] = after;
            Ok(Some(step))
        }
        StepVerdict::Stopped => Ok(None),
        StepVerdict::GotFurther => Err(Error::Conflict("the repair had got further than was known".into())),
    };
    change(subscription, topic, replace, || ()).await
}

/// Removes a repair from every feed, and gives it as it stood. What it has put in the backlog stays there.
pub(crate) async fn stop(subscription: &Subscription, id: &str) -> Result<RepairStatus> {
    let (removed, mut all_removed) = mpsc::unbounded_channel();
    for (topic, _) in parts(subscription).iter().filter(|(_, parts)| parts.iter().any(|part| part.status.id == id)) {
        let (id, removed) = (id.to_owned(), removed.clone());
        let remove = move |parts: &mut Vec<Repair>| {
            let Some(index) = parts.iter().position(|part| part.status.id == id) else { return Ok(None) };
            Ok(removed.send(parts.remove(index)).ok().map(|()| RepairStep::None))
        };
        change(subscription, topic, remove, || ()).await?;
    }
    let removed: Vec<_> = std::iter::from_fn(|| all_removed.try_recv().ok()).collect();
    let name = &subscription.name;
    let unknown = || Error::NotFound(format!("the subscription {name} is running no repair with the id {id:?}"));
    repair::statuses(&removed).pop().ok_or_else(unknown)
}

/// `edit` gives the step to take with its change, or else `None` or an error to leave all as it is.
async fn change(
    subscription: &Subscription,
    topic: &Topic,
    edit: impl FnOnce(&mut Vec<Repair>) -> Result<Option<RepairStep>> + Send + 'static,
    then: impl FnOnce() + Send + 'static,
) -> Result<()> {
    let (list, name) = (subscription.repairs_to_change(), topic.name.clone());
    let changing = subscription.with_feed(topic, move |feed| {
        Box::pin(async move {
            let mut parts = feed.repairs().to_vec();
            let mut edited = edit(&mut parts);
            if let Some(step) = edited.as_mut().ok().and_then(Option::take) {
                feed.repair(step, Some(parts.into())).await?;
            }
            list.set(&name, feed.repairs());
            then();
            Ok(edited.map(drop))
        })
    });
    refresh(subscription, topic, changing.await.flatten()).await
}

/// Also after a failure, since that is how the worker learns that the feed must be attached afresh.
async fn refresh<T>(subscription: &Subscription, topic: &Topic, outcome: Result<T>) -> Result<T> {
    let refreshed = subscription.ask(|reply| Message::Refresh(topic.name.clone(), reply)).await.flatten();
    outcome.and_then(|value| refreshed.map(|()| value))
}
