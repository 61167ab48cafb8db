//! The consume route: a pull of one event, acknowledged once the response has been written.

use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use forebay::{Error, Event, Forebay, Pull};
use forebay_core::settings::Secret;
use http::{HeaderValue, Method, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::headers::{self, MESSAGE_COUNT};
use super::translate::BACKEND;
use crate::client::{Client, subscription_path};
use crate::config::Loaded;
use crate::http::written::written;

/// Longer than the listener waits for a client that has stopped reading.
const LEASE: Duration = Duration::from_secs(120);
/// A broker's news of a message comes a moment after the message.
const BROKER_WAIT: Duration = Duration::from_millis(150);
/// For a message that is known to be there.
const BACKLOG_WAIT: Duration = Duration::from_secs(1);

type Taken = Result<Option<Response>, Box<dyn std::error::Error + Send + Sync>>;

pub struct Consumers {
    engine: Forebay,
    wait: Duration,
    /// For the native API of another server that runs the same files.
    token: Option<Secret>,
}

fn respond(event: &Event, left: u64) -> Response {
    let mut response = Response::new(Body::from(event.body.clone()));
    *response.status_mut() = StatusCode::RESET_CONTENT;
    let described = headers::describe(event).map(|(name, value)| (name, value.unwrap_or(HeaderValue::from_static(""))));
    response.headers_mut().extend(described.chain([(MESSAGE_COUNT, left.into())]));
    response
}

impl Consumers {
    pub fn new(engine: Forebay, loaded: &Loaded, on_broker: bool) -> Self {
        let token = loaded.tokens.values().find(|token| token.scopes.admin).map(|token| token.secret.clone());
        Self { engine, wait: if on_broker { BROKER_WAIT } else { Duration::ZERO }, token }
    }

    /// The response for the oldest message, if there is one.
    pub async fn take(&self, subscription: &str) -> Taken {
        match self.take_here(subscription).await {
            Err(Error::Elsewhere { url, .. }) => self.take_from_owner(subscription, &url).await,
            taken => Ok(taken?),
        }
    }

    async fn pull(&self, subscription: &str, wait: Duration) -> forebay::Result<Option<forebay::Delivery>> {
        let mut pull = Pull::waiting(wait);
        (pull.max, pull.lease) = (Some(1), Some(LEASE));
        Ok(self.engine.pull(subscription, pull).await?.pop())
    }

    async fn take_here(&self, subscription: &str) -> forebay::Result<Option<Response>> {
        let mut delivery = self.pull(subscription, self.wait).await?;
        if delivery.is_none() {
            let status = self.engine.subscription(subscription)?;
            if status.ledger.lag > 0 || status.state == forebay::State::Waiting {
                delivery = self.pull(subscription, BACKLOG_WAIT).await?;
            }
        }
        let Some(delivery) = delivery else {
            // A queue that cannot be asked is not known to be empty.
            let problem = self.engine.health().backends.remove(BACKEND).flatten();
            return problem.map_or(Ok(None), |problem| Err(Error::Unavailable(problem)));
        };
        let left = self.engine.subscription(subscription).map_or(0, |status| status.ledger.lag);
        let (engine, subscription, written) = (self.engine.clone(), subscription.to_owned(), written());
        tokio::spawn(async move {
            let receipts = vec![delivery.receipt];
            let settled = match written.await {
                true => engine.ack(&subscription, receipts).await,
                false => engine.release(&subscription, receipts).await,
            };
            if let Err(error) = settled {
                tracing::warn!(subscription, "a consumed message will be offered again: {error}");
            }
        });
        Ok(Some(respond(&delivery.event, left)))
    }

    async fn take_from_owner(&self, subscription: &str, url: &str) -> Taken {
        let owner = Client::new(url, self.token.as_ref().map(Secret::expose), None)?;
        let path = subscription_path(subscription);
        let [wait, lease] = [self.wait, LEASE].map(forebay_core::settings::show_duration);
        let options = json!({"max": 1, "wait": wait, "lease": lease, "encoding": "base64"});
        let mut pulled: Pulled = owner.call(Method::POST, &format!("{path}/pull"), &options).await?.json()?;
        let Some(PulledEvent { receipt, base64, content_type, attributes }) = pulled.events.pop() else {
            return Ok(None);
        };
        let status: Value = owner.get(&path).await.and_then(|reply| reply.json()).unwrap_or_default();
        let mut event = Event::default();
        event.body = BASE64_STANDARD.decode(base64)?.into();
        (event.content_type, event.attributes) = (content_type, attributes);
        let written = written();
        tokio::spawn(async move {
            let (action, body) = (if written.await { "ack" } else { "release" }, json!({"receipts": [receipt]}));
            if let Err(error) = owner.call(Method::POST, &format!("{path}/{action}"), &body).await {
                tracing::warn!("a consumed message will be offered again: {error}");
            }
        });
        Ok(Some(respond(&event, status["ledger"]["lag"].as_u64().unwrap_or(0))))
    }
}

#[derive(Deserialize)]
struct Pulled {
    events: Vec<PulledEvent>,
}

#[derive(Deserialize)]
struct PulledEvent {
    receipt: String,
    base64: String,
    content_type: Option<compact_str::CompactString>,
    #[serde(default)]
    attributes: forebay::Attributes,
}
