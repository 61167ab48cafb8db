//! Liveness and readiness, in the shapes that Protean's probes have.

use std::collections::BTreeMap;
use std::sync::Arc;

use forebay::{CircuitState, Severity, Snapshot, State, SubscriptionStatus};
use forebay_core::settings::EMBEDDED;
use http::{Method, StatusCode};
use serde::Serialize;
use utoipa::ToSchema;

use crate::http::{Access, Answer, Call, Route, json_answer};

pub fn routes() -> [Route; 4] {
    let liveness = |route: Route| route.gives::<Liveness>(200, "Alive.").gives::<Liveness>(503, "A worker is stuck.");
    [
        liveness(Route::new(Method::GET, "/livez", Access::Public, live)).about(
            "live",
            "Check liveness",
            "Fails only when a restart would help. Where there are tokens, `checks` needs `monitor`.",
        ),
        liveness(Route::new(Method::GET, "/healthz", Access::Public, live)).about(
            "health",
            "Check health",
            "The same as `/livez`.",
        ),
        Route::new(Method::GET, "/readyz", Access::Public, ready)
            .about(
                "ready",
                "Check readiness",
                "An open breaker, a missing topic or a broker that is down shows in `checks` and leaves it 200. Where \
                 there are tokens, `checks` needs `monitor`.",
            )
            .gives::<Readiness>(200, "Ready.")
            .gives::<Readiness>(503, "Waiting to read a shared store, draining or stopping (`unavailable`), or the embedded store fails (`degraded`)."),
        Route::new(Method::POST, "/drainz", Access::Admin, drain)
            .about(
                "drain",
                "Drain the server",
                "Stops handing out events and fails `/readyz`, until a restart. Publishes and acks are still served.",
            )
            .gives::<Draining>(200, "Draining.")
            .refuses(&[500]),
    ]
}

#[derive(Serialize, ToSchema)]
struct Liveness {
    /// `ok` or `unavailable`.
    status: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    checks: Option<LivenessChecks>,
}

#[derive(Serialize, ToSchema)]
struct LivenessChecks {
    /// `responsive` or `stuck`.
    event_loop: &'static str,
    /// Subscriptions whose worker has stopped looping.
    #[serde(skip_serializing_if = "Option::is_none")]
    stuck_workers: Option<Vec<String>>,
}

#[derive(Serialize, ToSchema)]
struct Readiness {
    /// `ok`, `degraded` or `unavailable`.
    status: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    checks: Option<ReadinessChecks>,
}

#[derive(Serialize, ToSchema)]
struct ReadinessChecks {
    shutting_down: bool,
    draining: bool,
    /// The embedded store: `ok` or `unavailable`.
    event_store: &'static str,
    /// The other back ends, likewise.
    brokers: BTreeMap<String, &'static str>,
    /// Always empty, for tools written for Protean.
    providers: BTreeMap<String, &'static str>,
    /// Always empty, likewise.
    caches: BTreeMap<String, &'static str>,
    subscriptions: SubscriptionChecks,
    findings: Vec<FindingCheck>,
}

/// The monitored subscriptions that this server owns.
#[derive(Serialize, ToSchema)]
struct SubscriptionChecks {
    total: usize,
    details: Vec<SubscriptionCheck>,
}

#[derive(Serialize, ToSchema)]
struct SubscriptionCheck {
    name: String,
    /// The same as `name`.
    handler_name: String,
    /// Always `stream`.
    subscription_type: &'static str,
    /// Its topics, joined by commas.
    stream_category: String,
    /// `ok` with no lag and nothing pending, `unknown` while it waits for its topics, else `lagging`.
    status: &'static str,
    state: State,
    circuit_state: CircuitState,
    lag: u64,
    pending: u64,
    dlq_depth: u64,
    lag_seconds: f64,
    /// Always `null`: the subscription's status has its rates.
    #[schema(required)]
    lag_drain_rate: Option<f64>,
}

#[derive(Serialize, ToSchema)]
struct FindingCheck {
    code: String,
    severity: Severity,
    subject: String,
}

#[derive(Serialize, ToSchema)]
struct Draining {
    /// Always `draining`.
    status: &'static str,
    pid: u32,
}

impl From<SubscriptionStatus> for SubscriptionCheck {
    fn from(status: SubscriptionStatus) -> Self {
        let ledger = status.ledger;
        Self {
            handler_name: status.name.clone(),
            name: status.name,
            subscription_type: "stream",
            stream_category: status.topics.join(","),
            status: match (status.state, ledger.lag + ledger.pending) {
                (State::Waiting, _) => "unknown",
                (_, 0) => "ok",
                _ => "lagging",
            },
            state: status.state,
            circuit_state: status.circuit_state,
            lag: ledger.lag,
            pending: ledger.pending,
            dlq_depth: ledger.dead,
            lag_seconds: status.lag_seconds,
            lag_drain_rate: None,
        }
    }
}

impl ReadinessChecks {
    fn new(snapshot: Snapshot, shutting_down: bool) -> Self {
        let word = |problem: Option<String>| if problem.is_none() { "ok" } else { "unavailable" };
        let mut backends = snapshot.health.backends;
        let details: Vec<SubscriptionCheck> = snapshot.subscriptions.into_iter().map(Into::into).collect();
        let findings = snapshot.findings.into_iter();
        Self {
            shutting_down,
            draining: snapshot.health.draining,
            event_store: word(backends.remove(EMBEDDED).flatten()),
            brokers: backends.into_iter().map(|(name, problem)| (name, word(problem))).collect(),
            providers: BTreeMap::new(),
            caches: BTreeMap::new(),
            subscriptions: SubscriptionChecks { total: details.len(), details },
            findings: findings
                .map(|finding| FindingCheck {
                    code: finding.code,
                    severity: finding.severity,
                    subject: finding.subject,
                })
                .collect(),
        }
    }
}

fn code(status: &str) -> StatusCode {
    if status == "ok" { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
}

async fn live(call: Arc<Call>) -> Answer {
    let stuck_workers = Some(call.app.engine.health().stuck_workers).filter(|stuck| !stuck.is_empty());
    let (status, event_loop) = if stuck_workers.is_none() { ("ok", "responsive") } else { ("unavailable", "stuck") };
    let checks = call.caller.is_monitor().then_some(LivenessChecks { event_loop, stuck_workers });
    json_answer(code(status), &Liveness { status, checks })
}

async fn ready(call: Arc<Call>) -> Answer {
    let (health, stopping) = (call.app.engine.health(), call.app.is_stopping());
    let status = match health.backends.get(EMBEDDED) {
        _ if stopping || health.draining || health.starting => "unavailable",
        Some(Some(_problem)) => "degraded",
        _ => "ok",
    };
    let checks = call.caller.is_monitor().then(|| ReadinessChecks::new(call.app.engine.monitored_snapshot(), stopping));
    json_answer(code(status), &Readiness { status, checks })
}

async fn drain(call: Arc<Call>) -> Answer {
    tracing::info!("draining, as /drainz asked");
    call.engine().drain_and_record().await?;
    json_answer(StatusCode::OK, &Draining { status: "draining", pid: std::process::id() })
}
