//! The task that keeps an [`Intake`] filled and measured.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use lapin::Consumer;
use lapin::options::BasicNackOptions;
use lapin::types::ShortString;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::buffer::Buffer;
use super::intake::Intake;
use super::link::{self, Fault, call};
use super::message::{Incoming, Outgoing};
use super::scan;
use super::window::Window;
use crate::{Error, Result};

const TICK_GATHERING: Duration = Duration::from_millis(25);
const TICK_BUSY: Duration = Duration::from_millis(100);
const TICK_IDLE: Duration = Duration::from_millis(500);
/// How long messages of a shared queue may lie here unwanted.
const HOARD_TIME: Duration = Duration::from_secs(1);
/// Someone else's quorum queue may drop a message after 20 returns, so from this many it is not returned by choice...
const RETURNS_FEW: i64 = 5;
/// ...and from this many it is published again, which starts its count afresh.
const RETURNS_MANY: i64 = 15;

/// Runs until stopped or failed, and then hands every unfinished event back to the broker.
pub async fn run(intake: Arc<Intake>) {
    let mut pump = Pump { intake: intake.clone(), consumer: None, consumers: 0, ages: VecDeque::new(), quiet: None };
    let error = match intake.stop.run_until_cancelled(pump.run()).await {
        Some(Err(error)) => error,
        _ => Error::Unavailable("the connection to RabbitMQ has been closed".into()),
    };
    intake.fail(error);
    // Before the consumer is dropped: cancelling it would return what is on its way ahead of what is held.
    link::close(&intake.channel).await;
}

async fn receive(intake: Arc<Intake>, mut consumer: Consumer, cancelled: CancellationToken) {
    let error = loop {
        let arrival = match consumer.next().await {
            Some(Ok(delivery)) => Incoming::new(delivery),
            Some(Err(error)) => break Fault::from(error).into(),
            None if cancelled.is_cancelled() => return,
            None => break Error::Unavailable(format!("RabbitMQ stopped delivering from {}", intake.plan.queue)),
        };
        let kept = if intake.plan.may_drop && arrival.returns >= RETURNS_MANY {
            intake.update(|window| window.arrive_aside(arrival.tag));
            intake.endangered.lock().push(arrival)
        } else {
            intake.update(|window| window.arrive(arrival))
        };
        if let Err(error) = kept {
            break error;
        }
    };
    intake.fail(error);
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
        let task = AbortOnDropHandle::new(tokio::spawn(receive(intake, consumer, cancelled.clone())));
        self.consumer = Some(Running { tag, cancelled, task });
        Ok(())
    }

    /// Publishes again the messages that are near the default delivery limit, before another return drops them. They
    /// go to the back of the queue: better out of order than lost.
    async fn rescue(&mut self) -> Result<()> {
        let intake = &self.intake;
        loop {
            let Some(message) = intake.endangered.lock().take(1, u64::MAX)?.pop() else { return Ok(()) };
            let copy = match message.redriven_at {
                Some(at) => Outgoing::redriven(&message.event, at),
                None => Outgoing::event(&message.event, true),
            };
            // Failing would close the channel, and so return the message once more. It waits for the next tick instead.
            if intake.broker.publisher.store(&intake.plan.queue, vec![copy]).await.is_err() {
                return intake.endangered.lock().push(message);
            }
            intake.update(|window| window.set_aside -= 1);
            intake.finish(vec![message.tag]).await?;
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
