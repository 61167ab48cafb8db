//! Exporting spans by OTLP, as the `OTEL_*` variables say.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use forebay::transport::Endpoint;
use forebay_core::settings::mask_url;
use http::{Request, Response};
use http_body_util::Full;
use opentelemetry::{KeyValue, global};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::{SpanExporter, WithExportConfig, WithHttpConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tokio::runtime::Handle;

use crate::config::process_environment;

const DEFAULT_COLLECTOR: &str = "http://localhost:4318";
const DEFAULT_TIMEOUT_MILLIS: u64 = 10_000;
/// The whole queue is allocated at the start.
const QUEUE_SPANS_MAX: u64 = 1_000_000;
const ANSWER_BYTES_MAX: usize = 1024 * 1024;
/// How long a server that stops waits for its last spans to be taken.
const FLUSH_WAIT: Duration = Duration::from_secs(3);

pub struct Telemetry(Option<SdkTracerProvider>);

impl Telemetry {
    /// Platforms set these variables for every program, so one that cannot be honoured does not stop the server.
    pub fn start() -> Self {
        Self(start_provider().inspect_err(|why| tracing::warn!("no spans are exported: {why}")).unwrap_or_default())
    }

    pub async fn stop(self) {
        let Some(provider) = self.0 else { return };
        // The exporter logs its own failures.
        let _ = tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(FLUSH_WAIT)).await;
    }
}

/// An empty variable is as good as none.
fn variable(name: &str) -> Option<String> {
    process_environment(&format!("OTEL_{name}")).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The exporter's variable for traces, or else the one for every signal.
fn exporter_variable(name: &str) -> Option<String> {
    variable(&format!("EXPORTER_OTLP_TRACES_{name}")).or_else(|| variable(&format!("EXPORTER_OTLP_{name}")))
}

/// `None` if spans are not asked for.
fn collector_url() -> Result<Option<String>, String> {
    if variable("SDK_DISABLED").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Ok(None);
    }
    match variable("TRACES_EXPORTER").map(|list| list.to_lowercase()) {
        Some(list) if list == "none" => return Ok(None),
        Some(list) if !list.split(',').any(|exporter| exporter.trim() == "otlp") => {
            return Err("OTEL_TRACES_EXPORTER must be otlp or none".into());
        }
        None if exporter_variable("ENDPOINT").is_none() => return Ok(None),
        _ => {}
    }
    if exporter_variable("PROTOCOL").is_some_and(|protocol| !protocol.eq_ignore_ascii_case("http/protobuf")) {
        return Err("OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, which collectors take on port 4318".into());
    }
    let base = variable("EXPORTER_OTLP_ENDPOINT").unwrap_or(DEFAULT_COLLECTOR.into());
    Ok(variable("EXPORTER_OTLP_TRACES_ENDPOINT").or(Some(format!("{}/v1/traces", base.trim_end_matches('/')))))
}

fn start_provider() -> Result<Option<SdkTracerProvider>, String> {
    let Some(url) = collector_url()? else { return Ok(None) };
    if exporter_variable("CLIENT_CERTIFICATE").is_some() {
        return Err("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE is set, and Forebay presents no certificate".into());
    }
    if variable("BSP_MAX_QUEUE_SIZE").and_then(|text| text.parse().ok()).is_some_and(|size: u64| size > QUEUE_SPANS_MAX)
    {
        return Err(format!("OTEL_BSP_MAX_QUEUE_SIZE must be at most {QUEUE_SPANS_MAX}"));
    }
    let endpoint = Endpoint::new(&url, exporter_variable("CERTIFICATE").as_deref().map(Path::new));
    let endpoint = endpoint.map_err(|why| format!("OTEL_EXPORTER_OTLP_ENDPOINT: {why}"))?;
    let millis = exporter_variable("TIMEOUT").and_then(|text| text.parse().ok()).filter(|millis| *millis > 0);
    let timeout = Duration::from_millis(millis.unwrap_or(DEFAULT_TIMEOUT_MILLIS));
    // The exporter logs the URL that it is given, and the real one may hold a password.
    let exporter = SpanExporter::builder().with_http().with_endpoint(endpoint.path().path()).with_timeout(timeout);
    let exporter = exporter.with_http_client(Collector { endpoint, timeout, runtime: Handle::current() }).build();
    let exporter = exporter.map_err(|error| error.to_string())?;

    let provider = SdkTracerProvider::builder().with_resource(resource()).with_batch_exporter(exporter).build();
    global::set_tracer_provider(provider.clone());
    global::set_text_map_propagator(TraceContextPropagator::new());
    forebay::record_spans();
    tracing::info!("exporting spans to {}", mask_url(&url));
    Ok(Some(provider))
}

fn resource() -> Resource {
    let resource = Resource::builder().with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
    let names_it = |list: String| list.split(',').any(|pair| pair.trim().starts_with("service.name="));
    let is_named = variable("SERVICE_NAME").is_some() || variable("RESOURCE_ATTRIBUTES").is_some_and(names_it);
    if is_named { resource } else { resource.with_service_name("forebay") }.build()
}

struct Collector {
    endpoint: Endpoint,
    timeout: Duration,
    /// The exporter calls from a thread of its own, which has none.
    runtime: Handle,
}

impl fmt::Debug for Collector {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Collector")
    }
}

#[async_trait]
impl HttpClient for Collector {
    async fn send_bytes(&self, mut request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let (endpoint, timeout) = (self.endpoint.clone(), self.timeout);
        *request.uri_mut() = endpoint.path().clone();
        let exchange = async move {
            let mut answer = endpoint.send(request.map(Full::new)).await?;
            let mut response = Response::new(answer.bytes(ANSWER_BYTES_MAX).await?);
            (*response.status_mut(), *response.headers_mut()) = (answer.status, answer.headers.clone());
            Ok::<_, HttpError>(response)
        };
        self.runtime.spawn(async move { tokio::time::timeout(timeout, exchange).await }).await??
    }
}
