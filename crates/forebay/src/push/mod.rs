//! Pushing events to a target, and reading its answer as an outcome.

mod content_encoding;
mod headers;
mod signature;

use std::borrow::Cow;
use std::pin::pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use forebay_backend::clock;
use forebay_core::catalog::{DefinedBy, SubscriptionDefinition};
use forebay_core::cause::{Cause, DeliveryError};
use forebay_core::dispatcher::Outcome;
use forebay_core::settings::{AttributeGlobs, SettingError};
use forebay_core::time::Timestamp;
use http::header::{CONTENT_TYPE, RETRY_AFTER, USER_AGENT};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, StatusCode};
use http_body_util::Full;

use self::signature::Signer;
use crate::Delivery;
use crate::compute::{self, Subject};
use crate::transport::{Answer, ConnectFailure, ConnectionLimit, Endpoint, Location, Origins, TransportError};
use crate::wire::{WireOptions, write_deliveries};

/// An answer's body is read this far, to keep the connection and to quote a failure. The status alone decides.
const BODY_BYTES_MAX: usize = 64 * 1024;
/// A request with more than this to copy or sign is built off the serving threads.
const INLINE_BYTES: usize = 1024 * 1024;
const BODY_WAIT: Duration = Duration::from_millis(250);
const QUOTE_BYTES_MAX: usize = 200;
/// How long a target that hung up has to show that it is still there.
const OPTIONS_WAIT: Duration = Duration::from_secs(5);

/// It holds no connection and no certificate, so it is cheap to make whenever its subscription has work.
pub(crate) struct Target {
    location: Arc<Location>,
    origins: Origins,
    /// Those that every request has.
    headers: HeaderMap,
    signer: Option<Signer>,
    attributes: Option<AttributeGlobs>,
    timeout: Duration,
    batches: bool,
    subject: Subject,
}

impl Target {
    /// `None` if the subscription has no target.
    pub fn new(
        name: &str,
        definition: &SubscriptionDefinition,
        connections: &ConnectionLimit,
    ) -> Result<Option<Self>, SettingError> {
        let settings = definition.settings();
        let Some(url) = &settings.target else { return Ok(None) };
        let wrong = |key, message: String| SettingError::new(&["subscriptions", name, key], message);
        let location =
            Location::new(url.expose(), settings.target_ca.as_deref()).map_err(|why| wrong("target", why))?;
        let mut headers = HeaderMap::new();
        headers.insert(USER_AGENT, HeaderValue::from_static(concat!("forebay/", env!("CARGO_PKG_VERSION"))));
        let own = settings.headers.iter().map(|(header, value)| (header.as_str(), value.expose()));
        for (header, value) in own.chain([("forebay-subscription", name)]) {
            let (Ok(parsed), Ok(value)) = (HeaderName::try_from(header), HeaderValue::try_from(value)) else {
                return Err(wrong("headers", format!("{header:?} or its value cannot be sent as a header")));
            };
            headers.insert(parsed, value);
        }
        Ok(Some(Self {
            location: Arc::new(location.restricted(definition.defined_by != DefinedBy::File)),
            origins: connections.origins().clone(),
            headers,
            signer: Signer::new(settings).map_err(|why| wrong("signing_secret", why))?,
            attributes: settings.forward_attributes.clone(),
            timeout: settings.timeout,
            batches: settings.push_batch > 1,
            subject: Subject::new("push", name),
        }))
    }

    /// Refuses a definition that cannot be pushed by, and reads its `target_ca`. After this, [`Self::new`] succeeds.
    pub fn prepare(
        name: &str,
        definition: &SubscriptionDefinition,
        connections: &ConnectionLimit,
    ) -> Result<(), SettingError> {
        let Some(target) = Self::new(name, definition, connections)? else { return Ok(()) };
        target
            .origins
            .prepare(&target.location)
            .map_err(|why| SettingError::new(&["subscriptions", name, "target"], why))
    }

    fn endpoint(&self) -> Result<Endpoint, TransportError> {
        self.origins.endpoint(&self.location).map_err(|why| TransportError::Connect(ConnectFailure::Tls, why))
    }

    /// `epoch` is that of this server's lease, where it needs one.
    pub async fn push(
        self: &Arc<Self>,
        deliveries: &[Delivery],
        decoded_since: Timestamp,
        epoch: Option<u64>,
    ) -> Outcome {
        let bytes = deliveries.iter().map(|delivery| delivery.event.body.len()).sum::<usize>();
        let bytes = bytes * self.signer.as_ref().map_or(usize::from(self.batches), Signer::key_count);
        let built = if bytes > INLINE_BYTES {
            Some(Box::pin(self.large_request(deliveries, decoded_since, bytes)).await)
        } else {
            None
        };
        let request = || {
            let mut request = built.as_deref().cloned().unwrap_or_else(|| self.request(deliveries, decoded_since));
            if let Some(epoch) = epoch {
                request.headers_mut().insert("forebay-epoch", epoch.into());
            }
            request
        };
        let endpoint = match self.endpoint() {
            Ok(endpoint) => endpoint,
            Err(error) => return Outcome::Unavailable { error: error.into(), delay: None },
        };
        // A host that never takes the connection is unavailable, which must be known before the push times out.
        let sending = pin!(endpoint.send_repeatable(request, self.timeout.mul_f64(0.9)));
        match tokio::time::timeout(self.timeout, sending).await {
            Ok(Ok(answer)) if answer.is_read() => judge(&answer, &[]),
            Ok(Ok(answer)) => Box::pin(read_and_judge(answer)).await,
            Ok(Err(error @ TransportError::Connect(..))) => Outcome::Unavailable { error: error.into(), delay: None },
            Ok(Err(error)) => {
                // A batch is split whatever the target would say.
                let target_answers = deliveries.len() == 1 && Box::pin(self.answers_options()).await;
                Outcome::Broken { error: error.into(), target_answers }
            }
            Err(_) => {
                let timeout = forebay_core::settings::show_duration(self.timeout);
                let message = format!("the target did not answer within {timeout}");
                Outcome::TimedOut { error: DeliveryError::new(Cause::Timeout, message) }
            }
        }
    }

    async fn answers_options(&self) -> bool {
        let Ok(endpoint) = self.endpoint() else { return false };
        endpoint.answers_options(self.headers.clone(), self.timeout.min(OPTIONS_WAIT)).await
    }

    /// Without the attributes that `forward_attributes` keeps back.
    fn as_forwarded<'a>(&self, deliveries: &'a [Delivery]) -> Cow<'a, [Delivery]> {
        let Some(globs) = &self.attributes else { return deliveries.into() };
        let mut deliveries = deliveries.to_vec();
        for delivery in &mut deliveries {
            Arc::make_mut(&mut delivery.event).attributes.retain(|name, _| globs.allows(name));
        }
        deliveries.into()
    }

    async fn large_request(
        self: &Arc<Self>,
        deliveries: &[Delivery],
        decoded_since: Timestamp,
        bytes: usize,
    ) -> Box<Request<Full<Bytes>>> {
        let (target, deliveries) = (self.clone(), deliveries.to_vec());
        compute::run(self.subject, bytes, move || Box::new(target.request(&deliveries, decoded_since))).await
    }

    fn request(&self, deliveries: &[Delivery], decoded_since: Timestamp) -> Request<Full<Bytes>> {
        let (whole, deliveries) = (deliveries, &*self.as_forwarded(deliveries));
        let mut headers = HeaderMap::with_capacity(self.headers.len() + 8);
        for (name, value) in &self.headers {
            headers.insert(name, value.clone());
        }
        let body = match deliveries {
            [delivery] if !self.batches => {
                headers::describe(delivery, decoded_since, &mut headers);
                content_encoding::describe(&whole[0].event, &mut headers);
                delivery.event.body.clone()
            }
            _ => {
                let mut body = Vec::new();
                write_deliveries(&mut body, deliveries, WireOptions { base64: false, receipts: false });
                headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
                body.into()
            }
        };
        if let Some(signer) = &self.signer {
            signer.sign(clock::now(), deliveries, &body, &mut headers);
        }
        if body.is_empty() {
            // Some servers refuse a POST with no length.
            headers.insert(http::header::CONTENT_LENGTH, HeaderValue::from_static("0"));
        }
        let mut request = Request::new(Full::new(body));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.location.path().clone();
        *request.headers_mut() = headers;
        request
    }
}

impl From<TransportError> for DeliveryError {
    fn from(error: TransportError) -> Self {
        let cause = match &error {
            TransportError::Connect(ConnectFailure::Dns, _) => Cause::Dns,
            TransportError::Connect(ConnectFailure::ForbiddenAddress, _) => Cause::ForbiddenAddress,
            TransportError::Connect(ConnectFailure::Refused, _) => Cause::Refused,
            TransportError::Connect(ConnectFailure::Unreachable, _) => Cause::Unreachable,
            TransportError::Connect(ConnectFailure::Tls, _) => Cause::Tls,
            TransportError::Broken(_) | TransportError::TooLong(_) => Cause::Broken,
        };
        Self::new(cause, error.to_string())
    }
}

async fn read_and_judge(mut answer: Answer) -> Outcome {
    let body = tokio::time::timeout(BODY_WAIT, answer.bytes(BODY_BYTES_MAX)).await;
    judge(&answer, &body.ok().and_then(Result::ok).unwrap_or_default())
}

fn judge(answer: &Answer, body: &[u8]) -> Outcome {
    let status = answer.status;
    if status.is_success() {
        return Outcome::Success { status: Some(status.as_u16()) };
    }
    let error = describe_failure(status, body);
    let wait = answer.headers.get(RETRY_AFTER).and_then(|value| retry_after(value.to_str().ok()?, SystemTime::now()));
    match (status, wait) {
        (StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE, Some(wait)) => {
            Outcome::RetryAfter { error, wait }
        }
        (StatusCode::TOO_MANY_REQUESTS, None) => Outcome::Throttled { error },
        (StatusCode::BAD_GATEWAY | StatusCode::SERVICE_UNAVAILABLE, _) => Outcome::Unavailable { error, delay: None },
        _ => Outcome::Rejected { error, delay: None },
    }
}

fn describe_failure(status: StatusCode, body: &[u8]) -> DeliveryError {
    let quote = String::from_utf8_lossy(&body[..body.len().min(QUOTE_BYTES_MAX)]);
    let words =
        quote.split(|letter: char| letter.is_whitespace() || letter.is_control()).filter(|word| !word.is_empty());
    let error = if status.is_redirection() {
        DeliveryError::new(Cause::Status, format!("HTTP {status}; redirects are not followed"))
    } else {
        DeliveryError::new(Cause::Status, format!("HTTP {status}")).with_answer(words.collect::<Vec<_>>().join(" "))
    };
    error.with_status(status.as_u16())
}

/// `Retry-After` is either seconds or a date.
fn retry_after(value: &str, now: SystemTime) -> Option<Duration> {
    match value.trim().parse::<f64>() {
        Ok(seconds) => (seconds >= 0.0).then(|| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        Err(_) => Some(httpdate::parse_http_date(value).ok()?.duration_since(now).unwrap_or_default()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_takes_seconds_or_a_date_and_nothing_else() {
        let now = httpdate::parse_http_date("Sun, 06 Nov 1994 08:49:37 GMT").unwrap();
        assert_eq!(retry_after("120", now), Some(Duration::from_secs(120)));
        assert_eq!(retry_after("Sun, 06 Nov 1994 08:49:47 GMT", now), Some(Duration::from_secs(10)));
        assert_eq!(retry_after("Sun, 06 Nov 1994 08:00:00 GMT", now), Some(Duration::ZERO));
        assert_eq!(retry_after("99999999999999999999999999", now), Some(Duration::MAX));
        for bad in ["-1", "soon", "NaN", ""] {
            assert_eq!(retry_after(bad, now), None, "{bad}");
        }
    }

    #[test]
    fn a_failure_quotes_the_answer_on_one_line() {
        let error = describe_failure(StatusCode::INTERNAL_SERVER_ERROR, b"no such\r\n\x1b order");
        assert_eq!(error.to_string(), "HTTP 500 Internal Server Error: no such order");
        assert_eq!((error.cause, error.status, error.answer), (Cause::Status, Some(500), Some("no such order".into())));
    }
}
