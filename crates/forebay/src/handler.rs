//! Consumers inside the process.

use std::fmt::Display;
use std::sync::Arc;
use std::time::Duration;

use forebay_core::cause::{Cause, DeliveryError};
use forebay_core::dispatcher::Outcome;
use forebay_core::retry::RetryPolicy;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;

use crate::error::Error;
use crate::types::Delivery;

/// Why a try failed: a handler's error, or a nack. Any error that is `Send` and `Sync` converts into it with `?`.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Failure {
    pub reason: String,
    /// Wait this long in place of the backoff, up to `max_retry_delay`.
    pub delay: Option<Duration>,
    /// The fault is not the event's: something that the consumer needs is down.
    pub unavailable: bool,
    /// Set by Forebay's own handlers that push, which know more than a reason.
    error: Option<Box<DeliveryError>>,
}

impl Failure {
    pub fn new(reason: impl Display) -> Self {
        Self { reason: reason.to_string(), ..Self::default() }
    }

    /// A failure that spends no attempt while nothing else succeeds.
    pub fn unavailable(reason: impl Display) -> Self {
        Self { unavailable: true, ..Self::new(reason) }
    }

    pub fn retry_in(mut self, delay: Duration) -> Self {
        self.delay = Some(delay);
        self
    }

    #[doc(hidden)]
    pub fn of_push(error: DeliveryError) -> Self {
        Self { reason: error.to_string(), error: Some(Box::new(error)), ..Self::default() }
    }

    /// `cause` says whether it is a nack or a handler's error.
    pub(crate) fn into_outcome(self, cause: Cause) -> Outcome {
        let error = self.error.map_or_else(|| DeliveryError::reported(cause, self.reason), |error| *error);
        let delay = self.delay;
        if self.unavailable { Outcome::Unavailable { error, delay } } else { Outcome::Rejected { error, delay } }
    }
}

impl<E: Into<Box<dyn std::error::Error + Send + Sync>>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self::new(error.into())
    }
}

/// An async function that takes one event. `Ok` acknowledges it; an error, a panic or a time-out fails the attempt.
pub trait Handler: Send + Sync + 'static {
    fn handle(&self, delivery: Delivery) -> impl Future<Output = Result<(), Failure>> + Send;
}

impl<F, Work> Handler for F
where
    F: Fn(Delivery) -> Work + Send + Sync + 'static,
    Work: Future<Output = Result<(), Failure>> + Send,
{
    fn handle(&self, delivery: Delivery) -> impl Future<Output = Result<(), Failure>> + Send {
        self(delivery)
    }
}

/// What one of several competing handlers does differently from its subscription.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct HandlerOptions {
    /// This handler's share of the subscription's `concurrency`.
    pub concurrency: Option<u32>,
    pub timeout: Option<Duration>,
    pub retry: Option<RetryPolicy>,
    /// The handler does little but wait for I/O, and is cheaper to run on the subscription's own task than on its own.
    pub only_waits: bool,
}

impl HandlerOptions {
    pub(crate) fn check(&self) -> Result<(), Error> {
        let zeros = [
            ("concurrency", self.concurrency == Some(0)),
            ("timeout", self.timeout == Some(Duration::ZERO)),
            ("max_attempts", self.retry.as_ref().is_some_and(|retry| retry.attempts_max() == 0)),
        ];
        let zero = zeros.into_iter().find(|(_, is_zero)| *is_zero);
        zero.map_or(Ok(()), |(key, _)| Err(Error::Malformed(format!("a handler's {key} must be above 0"))))
    }
}

/// A handler of any type, with its options.
pub(crate) struct AnyHandler {
    pub call: Box<dyn Fn(Delivery) -> BoxFuture<'static, Result<(), Failure>> + Send + Sync>,
    pub options: HandlerOptions,
}

impl AnyHandler {
    pub fn new(handler: impl Handler, options: HandlerOptions) -> Self {
        let handler = Arc::new(handler);
        let call = move |delivery| {
            let handler = handler.clone();
            async move { handler.handle(delivery).await }.boxed()
        };
        Self { call: Box::new(call), options }
    }
}
