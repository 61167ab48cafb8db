//! The channels that consume one subscription's queue, with the [`PrefetchWindow`] of what they hold.

use std::sync::Arc;
use std::time::{Duration, Instant};

use lapin::Channel;
use lapin::options::BasicAckOptions;
use lapin::types::ShortString;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use super::ages::Ages;
use super::buffer::Buffer;
use super::channels::{self, COPIES, Channels};
use super::connection::{AmqpResult, call};
use super::facts::{QueueFacts, QueueType};
use super::message::Incoming;
use super::returned::ReturnedQueue;
use super::shared::Shared;
use super::window::{Acks, PrefetchWindow, WindowRules};
use super::{layout, scan};
use crate::broker::{Lag, check_lease};
use crate::{Error, Lease, Result};

/// How long a `take` waits for messages that the broker is known to have.
const FILL_TIMEOUT: Duration = Duration::from_secs(1);
/// A channel searches all that it holds for each single ack, so one that holds many is sent only a few at a time.
const SLOW_ACKS_MAX: usize = 64;

pub struct ReaderOptions {
    pub subscription: String,
    pub queue: ShortString,
    /// The topic is the queue itself.
    pub shared: bool,
    /// It is a `group` that Forebay did not create.
    pub foreign_group: bool,
    pub facts: QueueFacts,
    /// The queue of copies of its returned messages.
    pub returned: Option<ShortString>,
    pub lease: Option<Arc<dyn Lease>>,
}

pub struct QueueReader {
    pub broker: Arc<Shared>,
    pub options: ReaderOptions,
    pub channels: Mutex<Channels>,
    window: Mutex<PrefetchWindow>,
    returned: Option<tokio::sync::Mutex<ReturnedQueue>>,
    /// When there was last a sign that the queue may have dropped a message at its delivery limit.
    pub last_risk: Mutex<Option<Instant>>,
    lag: watch::Sender<Lag>,
    failure: Mutex<Option<Error>>,
    pub last_take: Mutex<Instant>,
    /// Asks the task to look at the window, or to measure first.
    pub wake: Notify,
    pub remeasure: Notify,
    pub stop: CancellationToken,
}

impl QueueReader {
    /// It takes nothing from the subscription's queue until its consumer task runs.
    pub async fn open(broker: Arc<Shared>, options: ReaderOptions, ages: Ages) -> Result<Arc<Self>> {
        let rules = WindowRules {
            shared: options.shared,
            by_demand: options.shared || options.foreign_group,
            keeps_order: options.facts.kind == QueueType::Classic,
            removes_messages: options.facts.removes_messages(),
            unacked_max: broker.unacked_max,
            max_length: options.facts.max_length(),
            max_bytes: options.facts.max_bytes(),
        };
        let mut window = PrefetchWindow::new(rules, Buffer::new(broker.scratch.clone()), ages);
        let (mut channels, mut returned) = (Channels::default(), None);
        channels.insert(window.channel, broker.consuming.channel_for(&options.subscription).await?);
        if let Some(queue) = options.returned.clone() {
            let (mut queue, count) = ReturnedQueue::open(broker.clone(), &options.subscription, queue).await?;
            while let Some(copy) = queue.next(window.arrived < count).await? {
                window.arrive(copy)?;
            }
            channels.insert(COPIES, queue.channel.clone());
            returned = Some(queue.into());
        }
        let reader = Self {
            channels: Mutex::new(channels),
            window: Mutex::new(window),
            returned,
            last_risk: Mutex::default(),
            lag: watch::Sender::default(),
            failure: Mutex::default(),
            last_take: Mutex::new(Instant::now()),
            wake: Notify::new(),
            remeasure: Notify::new(),
            stop: broker.closed.child_token(),
            broker,
            options,
        };
        reader.measure().await?;
        Ok(Arc::new(reader))
    }

    pub fn lag(&self) -> watch::Receiver<Lag> {
        self.lag.subscribe()
    }

    pub fn inspect<T>(&self, read: impl FnOnce(&PrefetchWindow) -> T) -> T {
        read(&self.window.lock())
    }

    /// Changes the window, and announces its lag.
    pub fn update<T>(&self, change: impl FnOnce(&mut PrefetchWindow) -> T) -> T {
        let mut window = self.window.lock();
        let result = change(&mut window);
        let lag = window.lag();
        self.lag.send_if_modified(|announced| std::mem::replace(announced, lag) != lag);
        if window.next_prefetch().is_some() {
            self.wake.notify_one();
        }
        result
    }

    /// The one that new messages arrive on.
    pub fn channel(&self) -> AmqpResult<Channel> {
        let number = self.inspect(|window| window.channel);
        self.channels.lock().get(number)
    }

    /// Something has been published to the queue.
    pub fn notify_published(&self) {
        if !self.inspect(|window| window.consuming) {
            self.remeasure.notify_one();
        }
    }

    pub fn check(&self) -> Result<()> {
        check_lease(self.options.lease.as_deref())?;
        self.failure.lock().clone().map_or(Ok(()), Err)
    }

    pub fn fail(&self, error: Error) {
        self.failure.lock().get_or_insert(error);
        self.update(|window| window.revision += 1);
        self.stop.cancel();
    }

    /// The queue may have dropped a message at its delivery limit.
    pub fn note_risk(&self) {
        *self.last_risk.lock() = Some(Instant::now());
        self.update(PrefetchWindow::make_inexact);
    }

    /// An answer on a channel comes behind the deliveries already sent, so it may take as long as those keep coming.
    pub async fn call<T>(&self, work: impl Future<Output = lapin::Result<T>>) -> AmqpResult<T> {
        let mut work = std::pin::pin!(work);
        loop {
            let arrived = self.inspect(|window| window.arrived);
            match call(async { AmqpResult::Ok(work.as_mut().await) }).await {
                Err(_) if self.inspect(|window| window.arrived) > arrived => {}
                answer => return Ok(answer??),
            }
        }
    }

    pub async fn measure(&self) -> Result<()> {
        let (channel, arrived_before) = (self.channel()?, self.inspect(|window| window.arrived));
        let queue = self.call(layout::count(&channel, &self.options.queue)).await?;
        self.update(|window| window.measured(arrived_before, queue.message_count().into(), queue.consumer_count()));
        Ok(())
    }

    /// Takes in what the present consumer has delivered.
    pub async fn receive(&self, mut messages: Vec<Incoming>) -> Result<()> {
        let is_counted = |message: &Incoming| message.arrival.delivery_count > 0;
        if let Some(returned) = self.returned.as_ref().filter(|_| messages.iter().any(is_counted)) {
            let (originals, others): (Vec<_>, Vec<_>) = messages.into_iter().partition(is_counted);
            if originals.iter().any(|message| message.arrival.delivery_count > 1) {
                self.note_risk();
            }
            self.update(|window| window.is_copying = true);
            let mut returned = returned.lock().await;
            messages = if returned.store(&originals).await {
                self.hold_copies(&mut returned, originals).await?;
                others
            } else {
                self.note_risk();
                let mut all: Vec<Incoming> = originals.into_iter().chain(others).collect();
                all.sort_by_key(|message| message.arrival.tag);
                all
            };
        }
        self.update(|window| {
            window.is_copying = false;
            messages.into_iter().try_for_each(|message| window.arrive(message))
        })
    }

    /// The originals are acknowledged before the window has any later tag, so that no merged ack can cover them.
    async fn hold_copies(&self, returned: &mut ReturnedQueue, originals: Vec<Incoming>) -> Result<()> {
        let tags: Vec<u64> = originals.into_iter().map(|message| channels::split(message.arrival.tag).1).collect();
        let (channel, mut due) = (self.channel()?, tags.len());
        scan::acknowledge(&channel, tags).await?;
        while let Some(copy) = returned.next(due > 0).await? {
            self.update(|window| window.arrive(copy))?;
            due = due.saturating_sub(1);
        }
        Ok(())
    }

    /// Takes in copies that came when none was expected.
    pub async fn collect_late_copies(&self) -> Result<()> {
        match self.returned.as_ref().and_then(|returned| returned.try_lock().ok()) {
            Some(mut returned) => self.hold_copies(&mut returned, Vec::new()).await,
            None => Ok(()),
        }
    }

    pub async fn take(&self, max: usize, max_bytes: u64) -> Result<Vec<Incoming>> {
        *self.last_take.lock() = Instant::now();
        let starting = self.update(|window| {
            window.asked = window.asked.max(max);
            window.wanting = window.buffer.len() < max;
            window.awaits_demand()
        });
        if starting {
            let (mut lag, deadline) = (self.lag(), tokio::time::Instant::now() + FILL_TIMEOUT);
            while self.inspect(PrefetchWindow::is_filling)
                && tokio::time::timeout_at(deadline, lag.changed()).await.is_ok()
            {}
        }
        self.check()?;
        self.update(|window| window.take(max, max_bytes))
    }

    /// Returns once the queue has the acks. An ack has no answer, but a channel keeps its commands in order.
    pub async fn finish(&self, tags: Vec<u64>) -> Result<()> {
        if tags.is_empty() {
            return self.check();
        }
        // They leave the window whatever follows, since the totals have them already.
        let (acks, are_slow) = self.update(|window| (window.finish(tags), window.has_slow_acks()));
        self.check()?;
        for (number, acks) in acks {
            let channel = self.channels.lock().get(number)?;
            self.acknowledge(&channel, acks, if are_slow { SLOW_ACKS_MAX } else { usize::MAX }).await?;
            if number != self.inspect(|window| window.channel) {
                self.call(layout::count(&channel, &self.options.queue)).await?;
            }
        }
        self.measure().await
    }

    async fn acknowledge(&self, channel: &Channel, acks: Acks, at_once: usize) -> AmqpResult<()> {
        let mut batches = acks.singly.chunks(at_once).map(<[u64]>::to_vec).collect::<Vec<_>>().into_iter();
        let through = async {
            let Some(tag) = acks.through else { return Ok(()) };
            call(channel.basic_ack(tag, BasicAckOptions { multiple: true })).await
        };
        tokio::try_join!(through, scan::acknowledge(channel, batches.next().unwrap_or_default()))?;
        for batch in batches {
            self.call(layout::count(channel, &self.options.queue)).await?;
            scan::acknowledge(channel, batch).await?;
        }
        Ok(())
    }
}
