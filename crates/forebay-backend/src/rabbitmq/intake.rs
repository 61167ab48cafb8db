//! The channel that consumes one subscription's queue, and the task that keeps its [`Window`] filled and measured.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use forebay_core::feed::Reads;
use futures_util::StreamExt;
use lapin::options::{BasicAckOptions, BasicNackOptions};
use lapin::types::ShortString;
use lapin::{Channel, Consumer};
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::buffer::Buffer;
use super::link::{self, Answer, Fault, call};
use super::message::{Incoming, Outgoing};
use super::window::Window;
use super::{Broker, layout, scan};
use crate::broker::Level;
use crate::{Error, Lease, Result};

const TICK_GATHERING: Duration = Duration::from_millis(25);
const TICK_BUSY: Duration = Duration::from_millis(100);
const TICK_IDLE: Duration = Duration::from_millis(500);
/// How long a `take` waits for messages that the broker is known to have.
const FILL_PATIENCE: Duration = Duration::from_secs(1);
/// How long messages of a shared queue may lie here unwanted.
const HOARD_TIME: Duration = Duration::from_secs(1);
/// Someone else's quorum queue may drop a message after 20 returns, so from this many it is not returned by choice...
const RETURNS_FEW: i64 = 5;
/// ...and from this many it is published again, which starts its count afresh.
const RETURNS_MANY: i64 = 15;

pub struct Plan {
    pub queue: ShortString,
    pub shared: bool,
    /// The queue is not known to be free of a delivery limit.
    pub may_drop: bool,
    pub lease: Option<Arc<dyn Lease>>,
}

pub struct Intake {
    broker: Arc<Broker>,
    pub plan: Plan,
    channel: Channel,
    window: Mutex<Window>,
    /// Messages that are near the queue's delivery limit.
    endangered: Mutex<Buffer>,
    level: watch::Sender<Level>,
    failure: Mutex<Option<Error>>,
    last_take: Mutex<Instant>,
    /// Asks the task to look at the window, or to measure first.
    look: Notify,
    remeasure: Notify,
    pub stop: CancellationToken,
}

impl Intake {
    pub async fn open(broker: Arc<Broker>, plan: Plan) -> Result<Arc<Self>> {
        let intake = Self {
            channel: broker.consuming.channel().await?,
            window: Mutex::new(Window::new(plan.shared, Buffer::new(broker.scratch.clone()))),
            endangered: Mutex::new(Buffer::new(broker.scratch.clone())),
            level: watch::Sender::default(),
            failure: Mutex::default(),
            last_take: Mutex::new(Instant::now()),
            look: Notify::new(),
            remeasure: Notify::new(),
            stop: broker.closed.child_token(),
            broker,
            plan,
        };
        intake.measure().await?;
        Ok(Arc::new(intake))
    }

    pub fn level(&self) -> watch::Receiver<Level> {
        self.level.subscribe()
    }

    pub fn inspect<T>(&self, look: impl FnOnce(&Window) -> T) -> T {
        look(&self.window.lock())
    }

    /// Changes the window, and announces its level.
    pub fn update<T>(&self, change: impl FnOnce(&mut Window) -> T) -> T {
        let mut window = self.window.lock();
        let result = change(&mut window);
        let level = window.level();
        self.level.send_if_modified(|announced| std::mem::replace(announced, level) != level);
        if window.next_prefetch().is_some() {
            self.look.notify_one();
        }
        result
    }

    /// Something has been published to the queue.
    pub fn nudge(&self) {
        if !self.inspect(|window| window.consuming) {
            self.remeasure.notify_one();
        }
    }

    pub fn check(&self) -> Result<()> {
        if self.plan.lease.as_ref().is_some_and(|lease| !lease.is_valid()) {
            return Err(Error::Fenced);
        }
        self.failure.lock().clone().map_or(Ok(()), Err)
    }

    fn fail(&self, error: Error) {
        self.failure.lock().get_or_insert(error);
        self.update(|window| window.revision += 1);
        self.stop.cancel();
    }

    /// An answer on this channel comes behind the deliveries already sent, so it may take as long as those keep coming.
    async fn call<T>(&self, work: impl Future<Output = lapin::Result<T>>) -> Answer<T> {
        let mut work = std::pin::pin!(work);
        loop {
            let arrived = self.inspect(|window| window.arrived);
            match call(async { Answer::Ok(work.as_mut().await) }).await {
                Err(_) if self.inspect(|window| window.arrived) > arrived => {}
                answer => return Ok(answer??),
            }
        }
    }

    pub async fn measure(&self) -> Result<()> {
        let arrived_before = self.inspect(|window| window.arrived);
        let queue = self.call(layout::count(&self.channel, &self.plan.queue)).await?;
        self.update(|window| window.measured(arrived_before, queue.message_count().into(), queue.consumer_count()));
        Ok(())
    }

    pub async fn take(&self, max: usize, max_bytes: u64) -> Result<Vec<Incoming>> {
        *self.last_take.lock() = Instant::now();
        let starting = self.update(|window| {
            window.asked = window.asked.max(max);
            window.wanting = window.buffer.len() < max;
            window.awaits_demand()
        });
        if starting {
            let (mut level, deadline) = (self.level(), tokio::time::Instant::now() + FILL_PATIENCE);
            while self.inspect(Window::is_filling) && tokio::time::timeout_at(deadline, level.changed()).await.is_ok() {
            }
        }
        self.check()?;
        self.update(|window| window.take(max, max_bytes))
    }

    /// Returns once the queue has the acks. An ack has no answer, but a channel keeps its commands in order.
    pub async fn finish(&self, tags: Vec<u64>) -> Result<()> {
        if tags.is_empty() {
            return Ok(());
        }
        let acks = self.update(|window| window.finish(tags));
        let through = async {
            let Some(tag) = acks.through else { return Ok(()) };
            call(self.channel.basic_ack(tag, BasicAckOptions { multiple: true })).await
        };
        tokio::try_join!(through, scan::acknowledge(&self.channel, acks.singly))?;
        self.measure().await
    }

    /// Runs until stopped or failed, and then hands every unfinished event back to the broker.
    pub async fn run(self: Arc<Self>) {
        let mut pump = Pump { intake: self.clone(), consumer: None, consumers: 0, ages: VecDeque::new(), quiet: None };
        let error = match self.stop.run_until_cancelled(pump.run()).await {
            Some(Err(error)) => error,
            _ => Error::Unavailable("the connection to RabbitMQ has been closed".into()),
        };
        self.fail(error);
        // Before the consumer is dropped: cancelling it would return what is on its way ahead of what is held.
        link::close(&self.channel).await;
    }

    async fn receive(self: Arc<Self>, mut consumer: Consumer, cancelled: CancellationToken) {
        let error = loop {
            let arrival = match consumer.next().await {
                Some(Ok(delivery)) => Incoming::new(delivery),
                Some(Err(error)) => break Fault::from(error).into(),
                None if cancelled.is_cancelled() => return,
                None => break Error::Unavailable(format!("RabbitMQ stopped delivering from {}", self.plan.queue)),
            };
            let kept = if self.plan.may_drop && arrival.returns >= RETURNS_MANY {
                self.update(|window| window.arrive_aside(arrival.tag));
                self.endangered.lock().push(arrival)
            } else {
                self.update(|window| window.arrive(arrival))
            };
            if let Err(error) = kept {
                break error;
            }
        };
        self.fail(error);
    }
}

struct Running {
    tag: ShortString,
    cancelled: CancellationToken,
    task: AbortOnDropHandle<()>,
}

struct Pump {
    intake: Arc<Intake>,
    consumer: Option<Running>,
    consumers: u64,
    /// Each tag that was the latest at a tick, with the tick before it: no delivery up to it is older.
    ages: VecDeque<(u64, Instant)>,
    /// How many messages had arrived when the queue was last found empty.
    quiet: Option<u64>,
}

impl Pump {
    async fn run(&mut self) -> Result<()> {
        let intake = self.intake.clone();
        let mut last_tick = Instant::now();
        loop {
            intake.check()?;
            if let Some(prefetch) = intake.inspect(Window::next_prefetch) {
                self.replace_consumer(prefetch).await?;
            }
            tokio::select! {
                biased;
                () = tokio::time::sleep_until((last_tick + self.tick()).into()) => {}
                () = intake.look.notified() => continue,
                () = intake.remeasure.notified() => {}
            }
            intake.measure().await?;
            self.rescue().await?;
            self.end_gathering_if_quiet();
            self.stay_under_timeout(std::mem::replace(&mut last_tick, Instant::now()))?;
            if intake.plan.shared {
                self.stop_hoarding().await?;
            }
        }
    }

    fn tick(&self) -> Duration {
        self.intake.inspect(|window| match window {
            _ if window.gathering && !window.buffer.is_empty() => TICK_GATHERING,
            _ if window.consuming && window.last_arrival.elapsed() > TICK_IDLE => TICK_IDLE,
            _ => TICK_BUSY,
        })
    }

    async fn cancel_consumer(&mut self) -> Result<()> {
        let Some(running) = &mut self.consumer else { return Ok(()) };
        running.cancelled.cancel();
        self.intake.call(self.intake.channel.basic_cancel(running.tag.clone(), Default::default())).await?;
        call(async { (&mut running.task).await.map_err(|error| Fault::new(error.to_string())) }).await?;
        self.consumer = None;
        Ok(())
    }

    async fn replace_consumer(&mut self, prefetch: u16) -> Result<()> {
        let intake = self.intake.clone();
        if self.consumer.is_some() {
            self.cancel_consumer().await?;
            // A quorum queue takes back what was on its way to the old consumer, which must come before newer messages.
            intake.measure().await?;
        }
        self.consumers += 1;
        intake.update(|window| window.begin_generation(prefetch));
        let consumer = scan::consume(&intake.channel, &intake.plan.queue, self.consumers, prefetch).await?;
        let (tag, cancelled) = (consumer.tag(), CancellationToken::new());
        let task = AbortOnDropHandle::new(tokio::spawn(intake.receive(consumer, cancelled.clone())));
        self.consumer = Some(Running { tag, cancelled, task });
        Ok(())
    }

    /// Publishes again the messages that are near the default delivery limit, before another return drops them. They
    /// go to the back of the queue: better out of order than lost.
    async fn rescue(&mut self) -> Result<()> {
        let intake = &self.intake;
        loop {
            let batch = intake.endangered.lock().take(usize::MAX, Reads::BYTES_MAX)?;
            if batch.is_empty() {
                return Ok(());
            }
            let copies = batch.iter().map(|message| match message.redriven_at {
                Some(at) => Outgoing::redriven(&message.event, at),
                None => Outgoing::event(&message.event, true),
            });
            intake.broker.publisher.store(&intake.plan.queue, copies.collect()).await?;
            intake.update(|window| window.set_aside -= batch.len());
            intake.finish(batch.iter().map(|message| message.tag).collect()).await?;
        }
    }

    /// When every message of the queue is a returned one, no fresh one comes to show that they are all here.
    fn end_gathering_if_quiet(&mut self) {
        self.intake.update(|window| {
            let quiet = (window.at_broker() == 0 && !window.buffer.is_empty()).then_some(window.arrived);
            if std::mem::replace(&mut self.quiet, quiet) == quiet && quiet.is_some() {
                window.end_gathering();
            }
        });
    }

    /// The broker closes a channel that holds a delivery past `consumer_timeout`. Letting go before that, between
    /// deliveries if there is such a moment, repeats fewer of them.
    fn stay_under_timeout(&mut self, previous_tick: Instant) -> Result<()> {
        let (oldest, latest) = self.intake.inspect(|window| (window.oldest_tag(), window.last_tag()));
        if self.ages.back().is_none_or(|(tag, _)| *tag < latest) {
            self.ages.push_back((latest, previous_tick));
        }
        while self.ages.pop_front_if(|(tag, _)| oldest.is_none_or(|oldest| *tag < oldest)).is_some() {}
        let timeout = self.intake.broker.consumer_timeout;
        let is_calm = self.intake.last_take.lock().elapsed() > timeout / 100;
        let allowed = timeout.mul_f64(if is_calm { 0.8 } else { 0.9 });
        if self.ages.front().is_some_and(|(_, since)| since.elapsed() > allowed) {
            return Err(Error::Unavailable(
                "taking unfinished events afresh, ahead of RabbitMQ's consumer_timeout".into(),
            ));
        }
        Ok(())
    }

    async fn stop_hoarding(&mut self) -> Result<()> {
        let intake = self.intake.clone();
        let unwanted = |window: &Window| {
            let idle = intake.last_take.lock().elapsed() > HOARD_TIME && window.last_arrival.elapsed() > TICK_BUSY;
            let is_safe = !intake.plan.may_drop || window.buffer.peek().all(|message| message.returns < RETURNS_FEW);
            idle && !window.gathering && !window.buffer.is_empty() && window.in_use() == 0 && is_safe
        };
        if !intake.inspect(unwanted) {
            return Ok(());
        }
        self.cancel_consumer().await?;
        let given_back = intake.update(|window| {
            window.consuming = false;
            let still_unwanted = window.in_use() == 0;
            if still_unwanted {
                window.asked = 0;
                window.give_back(Buffer::new(intake.broker.scratch.clone()));
            }
            still_unwanted
        });
        if given_back {
            call(intake.channel.basic_nack(0, BasicNackOptions { multiple: true, requeue: true })).await?;
            intake.measure().await?;
        }
        Ok(())
    }
}
