//! The consumers that Forebay calls: an HTTP target, or handlers in this process.

use std::any::Any;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, resume_unwind};
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;

use forebay_backend::Lease;
use forebay_core::cause::{Cause, DeliveryError};
use forebay_core::connections::TargetHealth;
use forebay_core::dispatcher::{AckId, Outcome, Outgoing};
use forebay_core::settings::{Mode, show_duration};
use forebay_core::time::Timestamp;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use tokio::task::JoinError;
use tokio_util::task::AbortOnDropHandle;

use super::Worker;
use crate::error::Result;
use crate::handler::AnyHandler;
use crate::push::Target;
use crate::spans::TrySpans;
use crate::subscription::SubscriptionConfig;
use crate::transport::{ConnectionLimit, Share};
use crate::types::{Delivery, Receipt};

/// A handler, with its share of the work.
struct RegisteredHandler {
    handler: AnyHandler,
    in_flight: u32,
}

impl RegisteredHandler {
    fn has_room(&self) -> bool {
        self.handler.options.concurrency.is_none_or(|limit| self.in_flight < limit)
    }
}

/// A push or a handler's call that has ended.
pub(super) struct DeliveryResult {
    ack_ids: Range<AckId>,
    outcome: Outcome,
    handler: Option<usize>,
}

/// A target, with its share of the server's connections.
pub(super) struct Pusher {
    target: Arc<Target>,
    share: Share,
}

/// Ends when a push that was waiting for a connection may go.
pub(super) async fn connection_granted(pusher: &Option<Pusher>) {
    match pusher {
        Some(pusher) => pusher.share.granted().await,
        None => std::future::pending().await,
    }
}

fn target_of(config: &SubscriptionConfig, connections: &ConnectionLimit) -> Option<Arc<Target>> {
    let target = Target::new(&config.name, &config.definition, connections);
    target.expect("the reconciler has prepared the target").map(Arc::new)
}

pub(super) struct Consumers {
    pub pusher: Option<Pusher>,
    handlers: Vec<RegisteredHandler>,
    /// Handlers take turns.
    next_handler: usize,
    /// Also those of pulls.
    pub spans: TrySpans,
    /// These run on the worker's own task. Dropping them cuts the deliveries short.
    pub deliveries: FuturesUnordered<BoxFuture<'static, DeliveryResult>>,
}

impl Consumers {
    pub fn new(config: &SubscriptionConfig, health: TargetHealth, connections: &ConnectionLimit) -> Self {
        let mut new = Self {
            pusher: None,
            handlers: Vec::new(),
            next_handler: 0,
            spans: TrySpans::default(),
            deliveries: FuturesUnordered::new(),
        };
        new.pusher = target_of(config, connections).map(|target| Pusher { target, share: connections.share(health) });
        new
    }

    /// Handlers would be lost with their worker.
    pub fn has_work(&self) -> bool {
        !self.deliveries.is_empty() || !self.handlers.is_empty()
    }

    pub fn cancel_deliveries(&mut self) {
        self.deliveries.clear();
        self.handlers.iter_mut().for_each(|consumer| consumer.in_flight = 0);
    }

    /// What is known of the target holds for as long as its URL is that of `before`.
    pub fn configure(
        &mut self,
        before: &SubscriptionConfig,
        config: &SubscriptionConfig,
        connections: &ConnectionLimit,
    ) {
        let kept = self.pusher.take().filter(|_| before.settings().target == config.settings().target);
        self.pusher = target_of(config, connections).map(|target| {
            let share = kept.map_or_else(|| connections.share(TargetHealth::Unknown), |pusher| pusher.share);
            Pusher { target, share }
        });
    }

    pub fn mode(&self) -> Mode {
        match (&self.pusher, self.handlers.is_empty()) {
            (Some(_), _) => Mode::Push,
            (None, false) => Mode::Handler,
            (None, true) => Mode::Pull,
        }
    }

    fn free_handler(&self) -> Option<usize> {
        let count = self.handlers.len();
        (0..count).map(|step| (self.next_handler + step) % count).find(|index| self.handlers[*index].has_room())
    }

    fn start(
        &mut self,
        ack_ids: Range<AckId>,
        handler: Option<usize>,
        work: impl Future<Output = Outcome> + Send + 'static,
    ) {
        self.deliveries.push(Box::pin(AssertUnwindSafe(work).catch_unwind().map(move |ended| {
            let outcome = ended.unwrap_or_else(|panic| Outcome::Rejected {
                error: DeliveryError::new(Cause::Handler, "the handler panicked").with_answer(panic_message(&*panic)),
                delay: None,
            });
            DeliveryResult { ack_ids, outcome, handler }
        })));
    }
}

/// Gives up a push once the lease has lapsed. That is checked before each step of it, so a server that was paused
/// while it waited for a connection sends nothing on waking.
fn while_owner<F: Future + Unpin>(is_owner: impl Fn() -> bool, mut push: F) -> impl Future<Output = Option<F::Output>> {
    std::future::poll_fn(move |context| if is_owner() { push.poll_unpin(context).map(Some) } else { Poll::Ready(None) })
}

pub(super) fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let text = panic.downcast_ref::<&str>().copied().or(panic.downcast_ref::<String>().map(String::as_str));
    text.unwrap_or("no message")
}

impl Worker {
    pub(super) fn add_handler(&mut self, now: Timestamp, handler: AnyHandler) -> Result<()> {
        if self.consumers.pusher.is_some() {
            return Err(self.conflict("pushes to its target, so it takes no handler"));
        }
        self.consumers.handlers.push(RegisteredHandler { handler, in_flight: 0 });
        self.dispatcher.configure(now, self.config.settings().clone(), Mode::Handler);
        Ok(())
    }

    pub(super) fn deliveries(&mut self, mut outgoing: Vec<Outgoing>) -> Vec<Delivery> {
        self.consumers.spans.start(&self.config.name, &mut outgoing, &mut self.dispatcher);
        let (subscription, logs) = (&*self.config.name, self.config.settings().log_deliveries);
        let delivery = |Outgoing { ack_id, topic, event, attempt, redelivered }| {
            if logs {
                tracing::info!(
                    subscription,
                    topic = &*topic,
                    id = &*event.id,
                    key = event.key.as_deref(),
                    attempt,
                    "delivering"
                );
            }
            Delivery { event, topic, attempt, redelivered, receipt: Receipt { run: self.run, ack_id } }
        };
        outgoing.into_iter().map(delivery).collect()
    }

    pub(super) fn start_deliveries(&mut self, now: Timestamp) {
        if self.consumers.pusher.is_some() {
            return self.start_pushes(now);
        }
        while let Some(index) = self.consumers.free_handler()
            && let Some((ack_ids, mut deliveries)) = self.next_push(now)
            && let Some(delivery) = deliveries.pop()
        {
            self.call_handler(index, ack_ids, delivery);
        }
    }

    /// The connection comes first, so that events wait for it in the dispatcher, where nothing is held against them.
    fn start_pushes(&mut self, now: Timestamp) {
        while let Some(Pusher { target, share }) = &mut self.consumers.pusher {
            if !self.dispatcher.may_push(now) {
                return share.withdraw();
            }
            let Some(permit) = share.try_permit() else { return };
            let (target, decoded_since) = (target.clone(), self.services.decoded_since);
            let Some((ack_ids, deliveries)) = self.next_push(now) else { return };
            let lease = deliveries.first().and_then(|first| self.lease_on(&first.topic));
            self.consumers.start(ack_ids, None, async move {
                // Pinned here, or each future around it would hold another copy of its state.
                let push = pin!(target.push(&deliveries, decoded_since, lease.as_ref().map(|lease| lease.epoch())));
                let pushed = pin!(permit.run(push, |outcome| outcome.status().is_some()));
                while_owner(|| lease.as_ref().is_none_or(|lease| lease.is_valid()), pushed)
                    .await
                    .flatten()
                    .unwrap_or(Outcome::Untried)
            });
        }
    }

    fn lease_on(&self, topic: &str) -> Option<Arc<dyn Lease>> {
        self.attachments.leases().next()?;
        let topic = self.config.all_topics().find(|known| &*known.name == topic)?;
        self.attachments.lease(&topic.backend_name).cloned()
    }

    fn next_push(&mut self, now: Timestamp) -> Option<(Range<AckId>, Vec<Delivery>)> {
        let outgoing = self.dispatcher.poll_push(now);
        let deliveries = self.deliveries(outgoing);
        let first = deliveries.first()?.receipt.ack_id;
        Some((first..first + deliveries.len() as u64, deliveries))
    }

    fn call_handler(&mut self, index: usize, ack_ids: Range<AckId>, delivery: Delivery) {
        self.consumers.next_handler = index + 1;
        let lease = self.lease_on(&delivery.topic);
        let consumer = &mut self.consumers.handlers[index];
        consumer.in_flight += 1;
        let timeout = consumer.handler.options.timeout.unwrap_or(self.config.settings().timeout);
        let call = (consumer.handler.call)(delivery);
        let call = async move {
            if lease.is_some_and(|lease| !lease.is_valid()) {
                return Outcome::Untried;
            }
            match tokio::time::timeout(timeout, call).await {
                Ok(Ok(())) => Outcome::ACK,
                Ok(Err(failure)) => failure.into_outcome(Cause::Handler),
                Err(_) => {
                    let message = format!("the handler took over {}", show_duration(timeout));
                    Outcome::TimedOut { error: DeliveryError::new(Cause::Timeout, message) }
                }
            }
        };
        if consumer.handler.options.only_waits {
            return self.consumers.start(ack_ids, Some(index), call);
        }
        // On a task of its own, a handler that computes or blocks holds up neither the worker nor the others.
        let task = AbortOnDropHandle::new(tokio::spawn(call));
        let ended = |error: JoinError| error.try_into_panic().map_or(Outcome::Untried, |panic| resume_unwind(panic));
        self.consumers.start(ack_ids, Some(index), task.map(move |joined| joined.unwrap_or_else(ended)));
    }

    pub(super) fn finish_delivery(&mut self, now: Timestamp, result: DeliveryResult) {
        let handler = result.handler.and_then(|index| self.consumers.handlers.get_mut(index));
        let policy = handler.and_then(|consumer| {
            consumer.in_flight -= 1;
            consumer.handler.options.retry.as_ref()
        });
        self.dispatcher.handle_outcome(now, result.ack_ids, &result.outcome, policy);
        if let Some(Pusher { share, .. }) = &self.consumers.pusher {
            let health = if result.outcome.status().is_some() { TargetHealth::Answers } else { share.health() };
            self.dispatcher.set_target_health(health);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[tokio::test]
    async fn a_push_that_waited_past_the_lease_is_not_sent() {
        let (is_owner, is_sent) = (Cell::new(true), Cell::new(false));
        let push = pin!(async {
            is_owner.set(false);
            tokio::task::yield_now().await;
            is_sent.set(true);
        });
        assert_eq!((while_owner(|| is_owner.get(), push).await, is_sent.get()), (None, false));
    }
}
