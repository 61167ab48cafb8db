//! What every librdkafka client of the adapter is wrapped in and called with.

use std::ops::Deref;
use std::time::{Duration, Instant};

use rdkafka::ClientContext;
use rdkafka::consumer::{BaseConsumer, ConsumerContext};
use rdkafka::error::{KafkaError, KafkaResult, RDKafkaErrorCode as Code};

/// How long one request may take.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);

/// A client that is destroyed on a thread of its own, because librdkafka waits for its threads and the network.
pub(super) struct DropInBackground<T: Send + 'static>(Option<T>);

impl<T: Send + 'static> DropInBackground<T> {
    pub fn new(client: T) -> Self {
        Self(Some(client))
    }
}

impl<T: Send + 'static> Deref for DropInBackground<T> {
    type Target = T;

    fn deref(&self) -> &T {
        self.0.as_ref().expect("present until dropped")
    }
}

impl<T: Send + 'static> Drop for DropInBackground<T> {
    fn drop(&mut self) {
        let client = self.0.take();
        // Without a thread to be had, the client is destroyed here.
        let _ = std::thread::Builder::new().name("kafka-close".into()).spawn(move || drop(client));
    }
}

/// For clients whose errors reach their callers anyway. The default logs each, even a partition's end, as an error.
#[derive(Clone)]
pub(super) struct SilentContext;

impl ClientContext for SilentContext {
    fn error(&self, _: KafkaError, _: &str) {}
}

impl ConsumerContext for SilentContext {}

pub(super) type PlainConsumer = BaseConsumer<SilentContext>;

/// The broker's or librdkafka's own words, without the wrapper's.
pub(super) fn describe_error(error: &KafkaError) -> String {
    match error {
        KafkaError::AdminOp(code) => code.to_string(),
        _ => error.rdkafka_error_code().map_or_else(|| error.to_string(), |code| code.to_string()),
    }
}

/// The cluster's ACLs do not allow it.
pub(super) fn is_denial(error: &KafkaError) -> bool {
    let code = if let KafkaError::AdminOp(code) = error { Some(*code) } else { error.rdkafka_error_code() };
    matches!(code, Some(Code::TopicAuthorizationFailed | Code::GroupAuthorizationFailed))
}

/// Repeats a blocking request while it fails quickly, as it does just after a topic's creation or an election.
pub(super) fn with_retries<T>(mut request: impl FnMut(Duration) -> KafkaResult<T>) -> KafkaResult<T> {
    const PAUSE: Duration = Duration::from_millis(50);
    let started = Instant::now();
    loop {
        match request(REQUEST_TIMEOUT.saturating_sub(started.elapsed()).max(PAUSE)) {
            Err(error) if is_denial(&error) => return Err(error),
            Err(_) if started.elapsed() + PAUSE < REQUEST_TIMEOUT => std::thread::sleep(PAUSE),
            outcome => return outcome,
        }
    }
}
