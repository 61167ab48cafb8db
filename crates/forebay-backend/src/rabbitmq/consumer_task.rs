//! The task that keeps a [`QueueReader`] filled and measured.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay_core::diagnosis::Hazard;
use futures_util::StreamExt;
use lapin::Consumer;
use lapin::options::BasicNackOptions;
use lapin::types::ShortString;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::buffer::Buffer;
use super::channels::COPIES;
use super::connection::{self, AmqpError, call};
use super::message::Incoming;
use super::reader::QueueReader;
use super::scan;
use super::window::PrefetchWindow;
use crate::{Error, Result};

const TICK_REORDERING: Duration = Duration::from_millis(25);
const TICK_BUSY: Duration = Duration::from_millis(100);
const TICK_IDLE: Duration = Duration::from_millis(500);
/// How long messages of a shared queue may lie here unwanted.
const IDLE_TIME: Duration = Duration::from_secs(1);
/// Under a lower delivery limit, no message is returned by choice.
const RETURNS_FEW: u64 = 3;
/// How many deliveries are taken in together, and so how many copies share a wait for the broker's confirmation.
const ARRIVALS_MAX: usize = 256;
/// How long a sign that the delivery limit may have dropped a message stays a finding.
const RISK_TIME: Duration = Duration::from_secs(600);
/// How long `unacked_max` must have kept every message back to be a finding.
const HELD_UP_TIME: Duration = Duration::from_secs(3);

/// Runs until stopped or failed, and then hands every unfinished event back to the broker.
pub async fn run(reader: Arc<QueueReader>) {
    let mut task = ConsumerTask {
        reader: reader.clone(),
        consumer: None,
        consumers: 0,
        ages: VecDeque::new(),
        copies_since: None,
        quiet: None,
    };
    let error = match reader.stop.run_until_cancelled(task.run()).await {
        Some(Err(error)) => error,
        _ => Error::Unavailable(connection::CLOSED.into()),
    };
    reader.fail(error);
    // Before the consumer is dropped: cancelling it would return what is on its way ahead of what is held.
    let channels = reader.channels.lock().all();
    for channel in channels {
        connection::close(&channel).await;
    }
}

async fn receive(reader: Arc<QueueReader>, consumer: Consumer, cancelled: CancellationToken) {
    let (channel, mut arrivals) = (reader.inspect(|window| window.channel), consumer.ready_chunks(ARRIVALS_MAX));
    let error = loop {
        let deliveries = match arrivals.next().await.map(lapin::Result::<Vec<_>>::from_iter) {
            Some(Ok(deliveries)) => deliveries,
            Some(Err(error)) => break AmqpError::from(error).into(),
            None if cancelled.is_cancelled() => return,
            None => break Error::Unavailable(format!("RabbitMQ stopped delivering from {}", reader.options.queue)),
        };
        let messages = deliveries.into_iter().map(|delivery| Incoming::on_channel(channel, delivery)).collect();
        if let Err(error) = reader.receive(messages).await {
            break error;
        }
    };
    reader.fail(error);
}

struct ActiveConsumer {
    tag: ShortString,
    cancelled: CancellationToken,
    task: AbortOnDropHandle<()>,
}

struct ConsumerTask {
    reader: Arc<QueueReader>,
    consumer: Option<ActiveConsumer>,
    consumers: u64,
    /// Each tag that was the latest at a tick, with the tick before it: no delivery up to it is older.
    ages: VecDeque<(u64, Instant)>,
    /// No copy that is held is older.
    copies_since: Option<Instant>,
    /// How many messages had arrived when the queue was last found empty.
    quiet: Option<u64>,
}

impl ConsumerTask {
    async fn run(&mut self) -> Result<()> {
        let reader = self.reader.clone();
        let mut last_tick = Instant::now();
        loop {
            reader.check()?;
            if let Some(prefetch) = reader.inspect(PrefetchWindow::next_prefetch) {
                self.replace_consumer(prefetch).await?;
            }
            tokio::select! {
                biased;
                () = tokio::time::sleep_until((last_tick + self.tick()).into()) => {}
                () = reader.wake.notified() => continue,
                () = reader.remeasure.notified() => {}
            }
            reader.measure().await?;
            reader.collect_late_copies().await?;
            self.check_channels()?;
            self.repeat_notices();
            self.end_reordering_if_quiet();
            self.stay_under_timeout(std::mem::replace(&mut last_tick, Instant::now()))?;
            if reader.options.shared {
                self.return_idle_messages().await?;
            }
        }
    }

    fn tick(&self) -> Duration {
        self.reader.inspect(|window| match window {
            _ if window.reordering && !window.buffer.is_empty() => TICK_REORDERING,
            _ if window.consuming && window.last_arrival.elapsed() > TICK_IDLE => TICK_IDLE,
            _ => TICK_BUSY,
        })
    }

    async fn cancel_consumer(&mut self) -> Result<()> {
        let Some(active) = &mut self.consumer else { return Ok(()) };
        active.cancelled.cancel();
        let channel = self.reader.channel()?;
        self.reader.call(channel.basic_cancel(active.tag.clone(), Default::default())).await?;
        call(async { (&mut active.task).await.map_err(|error| AmqpError::new(error.to_string())) }).await?;
        self.consumer = None;
        Ok(())
    }

    async fn replace_consumer(&mut self, prefetch: u16) -> Result<()> {
        let reader = self.reader.clone();
        if self.consumer.is_some() {
            self.cancel_consumer().await?;
            // A quorum queue takes back what was on its way to the old consumer, which must come before newer messages.
            reader.measure().await?;
        }
        if reader.inspect(PrefetchWindow::is_channel_full) {
            let channel = reader.broker.consuming.channel_for(&reader.options.subscription).await?;
            let number = reader.inspect(|window| window.channel) + 1;
            reader.channels.lock().insert(number, channel);
            reader.update(PrefetchWindow::begin_channel);
        }
        self.consumers += 1;
        reader.update(|window| window.begin_generation(prefetch));
        let channel = reader.channel()?;
        let consumer = scan::consume(&channel, &reader.options.queue, self.consumers, prefetch).await?;
        let (tag, cancelled) = (consumer.tag(), CancellationToken::new());
        let task = AbortOnDropHandle::new(tokio::spawn(receive(reader, consumer, cancelled.clone())));
        self.consumer = Some(ActiveConsumer { tag, cancelled, task });
        Ok(())
    }

    fn check_channels(&self) -> Result<()> {
        let is_in_use = |number| {
            self.reader
                .inspect(|window| [window.channel, COPIES].contains(&number) || window.oldest_on(number).is_some())
        };
        Ok(self.reader.channels.lock().check(is_in_use)?)
    }

    fn repeat_notices(&self) {
        let (broker, options) = (&self.reader.broker, &self.reader.options);
        let (subscription, queue) = (&options.subscription, &options.queue);
        let is_at_risk = self.reader.last_risk.lock().is_some_and(|at| at.elapsed() < RISK_TIME);
        let risk = || Hazard {
            why: format!(
                "The queue {queue} may have a delivery limit, by a policy or by the default of RabbitMQ 4, and messages \
                 were returned to it when {subscription} or another consumer was cut off. What it drops cannot be counted."
            ),
            fix: "Give it a dead-letter exchange or a very high delivery-limit, and stop the restarts.".into(),
        };
        if let Some(hazard) = options.facts.hazard(queue).or_else(|| is_at_risk.then(risk)) {
            broker.hazards.repeat(format!("queue {queue}"), hazard);
        }
        if self.reader.inspect(|window| window.is_at_unacked_max() && window.last_arrival.elapsed() > HELD_UP_TIME) {
            let why = format!(
                "The subscription {subscription} holds {} unfinished events of the queue {queue}, which is all that \
                 max_unacked allows, so those behind them wait.",
                broker.unacked_max
            );
            let fix = "Get its consumer to take them, park the event that holds them up, or raise max_unacked.".into();
            broker.limits.repeat(queue.to_string(), Hazard { why, fix });
        } else if self
            .reader
            .inspect(|window| window.is_at_length_limit() && window.last_arrival.elapsed() > HELD_UP_TIME)
        {
            let why = format!(
                "The subscription {subscription} holds half of what the length limit of the queue {queue} allows, so \
                 the events behind those wait."
            );
            let fix = "Get its consumer to take them, park the event that holds them up, or raise the limit.".into();
            broker.limits.repeat(queue.to_string(), Hazard { why, fix });
        }
    }

    /// When every message of the queue is a returned one, no fresh one comes to show that they are all here.
    fn end_reordering_if_quiet(&mut self) {
        self.reader.update(|window| {
            let quiet =
                (window.at_broker() == 0 && !window.buffer.is_empty() && !window.is_copying).then_some(window.arrived);
            if std::mem::replace(&mut self.quiet, quiet) == quiet && quiet.is_some() {
                window.end_reordering();
            }
        });
    }

    /// The broker closes a channel that holds a delivery past `consumer_timeout`. Letting go before that, between
    /// deliveries if there is such a moment, repeats fewer of them.
    fn stay_under_timeout(&mut self, previous_tick: Instant) -> Result<()> {
        let (oldest, latest) = self.reader.inspect(|window| (window.oldest_tag(), window.last_tag()));
        if self.ages.back().is_none_or(|(tag, _)| *tag < latest) {
            self.ages.push_back((latest, previous_tick));
        }
        while self.ages.pop_front_if(|(tag, _)| oldest.is_none_or(|oldest| *tag < oldest)).is_some() {}
        let has_copies = self.reader.inspect(|window| window.oldest_on(COPIES).is_some());
        self.copies_since = has_copies.then(|| self.copies_since.unwrap_or(previous_tick));
        let timeout = self.reader.broker.consumer_timeout;
        let is_calm = self.reader.last_take.lock().elapsed() > timeout / 100;
        let allowed = timeout.mul_f64(if is_calm { 0.8 } else { 0.9 });
        let oldest = self.ages.front().map(|(_, since)| *since).into_iter().chain(self.copies_since).min();
        if oldest.is_some_and(|since| since.elapsed() > allowed) {
            return Err(Error::Unavailable(
                "taking unfinished events afresh, ahead of RabbitMQ's consumer_timeout".into(),
            ));
        }
        Ok(())
    }

    async fn return_idle_messages(&mut self) -> Result<()> {
        let reader = self.reader.clone();
        let facts = &reader.options.facts;
        let may_return = |window: &PrefetchWindow| {
            let is_first_return = || window.buffer.peek().all(|arrival| arrival.delivery_count == 0);
            let has_low_limit = facts.delivery_limit().is_some_and(|limit| limit < RETURNS_FEW);
            window.can_give_back() && (!facts.may_limit_deliveries() || (!has_low_limit && is_first_return()))
        };
        let unwanted = |window: &PrefetchWindow| {
            let idle = reader.last_take.lock().elapsed() > IDLE_TIME && window.last_arrival.elapsed() > TICK_BUSY;
            idle && !window.reordering && !window.buffer.is_empty() && may_return(window)
        };
        if !reader.inspect(unwanted) {
            return Ok(());
        }
        self.cancel_consumer().await?;
        let given_back = reader.update(|window| {
            window.consuming = false;
            let still_unwanted = may_return(window);
            if still_unwanted {
                window.asked = 0;
                window.give_back(Buffer::new(reader.broker.scratch.clone()));
            }
            still_unwanted
        });
        if given_back {
            let channel = reader.channel()?;
            call(channel.basic_nack(0, BasicNackOptions { multiple: true, requeue: true })).await?;
            reader.measure().await?;
        }
        Ok(())
    }
}
