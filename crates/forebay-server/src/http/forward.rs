//! Passes a request to the server that owns its subscription, and gathers what the other servers know.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use axum::body::Body;
use axum::response::Response;
use forebay::WAIT_MAX;
use forebay::transport::Answer as PeerAnswer;
use futures_util::future::join_all;
use http::header::{AUTHORIZATION, CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use http::{HeaderMap, HeaderName, HeaderValue, Method};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use super::{Answer, Call, Problem};
use crate::client::Client;

/// Marks a request from another server. It is answered from what this server has, so it can never go round in a loop.
/// Its value is the address of that server's client.
const FORWARDED: HeaderName = HeaderName::from_static("forebay-forwarded");
/// Asks that every change in the shared store be taken up before the answer.
const LATEST: HeaderName = HeaderName::from_static("forebay-latest");
const ANSWER_BYTES_MAX: usize = 256 * 1024 * 1024;
const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);
/// One silent server must not hold up the status of the others for long.
const GATHER_TIMEOUT: Duration = Duration::from_secs(3);
const CLIENTS_MAX: usize = 256;

#[derive(Default)]
pub struct Peers {
    clients: Mutex<BTreeMap<String, Client>>,
}

impl Peers {
    pub async fn forward(&self, call: &Call, url: &str) -> Answer {
        if is_forwarded(call) {
            return Err(Problem::unavailable(format!("the subscription {} is changing owner; try again", call.name)));
        }
        let wait = if call.head.uri.path().ends_with("/pull") { WAIT_MAX } else { Duration::ZERO };
        let (answer, body) = self.ask(call, url, false, wait + ANSWER_TIMEOUT).await.map_err(|cause| {
            let is_topic = call.head.uri.path().starts_with("/v1/topics/");
            let what = if is_topic { "a subscription of the topic" } else { "the subscription" };
            Problem::unavailable(format!("another server owns {what} {}: {cause}", call.name))
        })?;
        let mut response = Response::new(Body::from(body));
        *response.status_mut() = answer.status;
        for name in [CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS] {
            if let Some(value) = answer.headers.get(&name) {
                response.headers_mut().insert(name, value.clone());
            }
        }
        Ok(response)
    }

    /// Puts the call to each owner in `elsewhere`. Returns their answers, and the subscriptions of those that gave none.
    pub async fn gather<T: DeserializeOwned>(
        &self,
        call: &Call,
        elsewhere: BTreeMap<String, String>,
    ) -> (Vec<T>, Vec<String>) {
        let (answers, unreachable) = self.gather_from(call, &elsewhere).await;
        (answers.into_iter().map(|(_, answer)| answer).collect(), unreachable)
    }

    /// As [`Self::gather`], with each answer after the URL that gave it.
    pub async fn gather_from<T: DeserializeOwned>(
        &self,
        call: &Call,
        elsewhere: &BTreeMap<String, String>,
    ) -> (Vec<(String, T)>, Vec<String>) {
        if is_forwarded(call) {
            return Default::default();
        }
        let mut elsewhere = elsewhere.clone();
        let urls: BTreeSet<String> = elsewhere.values().cloned().collect();
        let mut answers = Vec::new();
        for (url, answer) in urls.iter().zip(join_all(urls.iter().map(|url| self.ask_json(call, url, false))).await) {
            match answer {
                Ok(answer) => {
                    answers.push((url.clone(), answer));
                    elsewhere.retain(|_, owner| owner != url);
                }
                Err(cause) => tracing::debug!(url, cause, "another server did not answer"),
            }
        }
        (answers, elsewhere.into_keys().collect())
    }

    /// What the server at `url` gives for a `GET` of the call's path, once it has every stored change.
    pub async fn latest<T: DeserializeOwned>(&self, call: &Call, url: &str) -> Option<T> {
        self.ask_json(call, url, true).await.ok()
    }

    async fn ask_json<T: DeserializeOwned>(&self, call: &Call, url: &str, latest: bool) -> Result<T, String> {
        let (answer, body) = self.ask(call, url, latest, GATHER_TIMEOUT).await?;
        if !answer.status.is_success() {
            return Err(answer.status.to_string());
        }
        serde_json::from_slice(&body).map_err(|error| error.to_string())
    }

    async fn ask(
        &self,
        call: &Call,
        url: &str,
        latest: bool,
        limit: Duration,
    ) -> Result<(PeerAnswer, bytes::Bytes), String> {
        let client = self.client(url)?;
        let path = call.head.uri.path_and_query().map_or("/", |path| path.as_str());
        let sender = HeaderValue::try_from(call.peer.to_string()).ok();
        let mut headers = HeaderMap::from_iter([(FORWARDED, sender.unwrap_or(HeaderValue::from_static("1")))]);
        headers.extend(call.head.headers.get(AUTHORIZATION).map(|token| (AUTHORIZATION, token.clone())));
        for (name, value) in call.head.headers.iter().filter(|(name, _)| describes_event(name)) {
            headers.append(name, value.clone());
        }
        headers.extend(latest.then(|| (LATEST, HeaderValue::from_static("1"))));
        let (method, body) =
            if latest { (Method::GET, Default::default()) } else { (call.head.method.clone(), call.body.clone()) };
        let exchange = async {
            let mut answer = client.send(method, path, headers, body).await?;
            let body = answer.bytes(ANSWER_BYTES_MAX).await;
            body.map(|body| (answer, body)).map_err(|error| client.failure(error))
        };
        timeout(limit, exchange)
            .await
            .map_err(|_| format!("{url} did not answer in time"))?
            .map_err(|error| error.to_string())
    }

    fn client(&self, url: &str) -> Result<Client, String> {
        let mut clients = self.clients.lock();
        if let Some(client) = clients.get(url) {
            return Ok(client.clone());
        }
        // Servers come and go under new addresses.
        if clients.len() >= CLIENTS_MAX {
            clients.clear();
        }
        Ok(clients.entry(url.into()).or_insert(Client::new(url, None, None)?).clone())
    }
}

/// Where to forward a publish, since only a subscription's owner knows its backlog.
pub(super) fn bounds_owner(call: &Call) -> Option<String> {
    call.app.engine.bounds_owner(&call.name).filter(|_| !is_forwarded(call))
}

fn describes_event(name: &HeaderName) -> bool {
    let name = name.as_str();
    ["content-type", "idempotency-key", "traceparent", "tracestate"].contains(&name)
        || (name.starts_with("forebay-") && name != FORWARDED.as_str() && name != LATEST.as_str())
        || name.starts_with("ce-")
}

pub(super) fn wants_latest(call: &Call) -> bool {
    call.head.headers.contains_key(LATEST)
}

fn is_forwarded(call: &Call) -> bool {
    call.head.headers.contains_key(FORWARDED)
}

/// Where a forwarded request came from, by the word of the server that forwarded it.
pub(super) fn first_sender(headers: &HeaderMap) -> Option<IpAddr> {
    headers.get(FORWARDED)?.to_str().ok()?.parse().ok()
}
