//! Subscriptions: their settings, their status, and what an operator does to them.

use std::sync::Arc;
use std::time::SystemTime;

use axum::response::IntoResponse;
use forebay::{Applied, SeekTo, SubscriptionStatus, Table};
use forebay_core::time::parse_time;
use http::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::shapes::{SubscriptionSettings, applied_status};
use crate::config::confine_target_ca;
use crate::http::forward::wants_latest;
use crate::http::{Access, Answer, Call, Problem, Route, json_answer};

const SUBSCRIPTION: &str = "/v1/subscriptions/{subscription}";

pub fn routes() -> [Route; 8] {
    let setting = |route: Route| {
        let route = route.takes::<SubscriptionSettings>().refuses(&[409, 422, 507]);
        route.gives::<WrittenSubscription>(201, "Created.").gives::<WrittenSubscription>(200, "Changed.")
    };
    let acting = |route: Route| {
        route.gives::<SubscriptionStatus>(200, "Done, and kept across restarts.").refuses(&[409, 410, 422, 507])
    };
    [
        Route::new(Method::GET, SUBSCRIPTION, Access::ConsumeOrMonitor, show)
            .about("getSubscription", "Show a subscription", "Its ledger, rates, forecast, losses and settings.")
            .gives::<SubscriptionStatus>(200, "Its status."),
        setting(Route::new(Method::PUT, SUBSCRIPTION, Access::Admin, set)).about(
            "setSubscription",
            "Create or replace a subscription",
            "Replaces its settings and keeps its place. A `target` must be within `allowed_targets`.",
        ),
        setting(Route::new(Method::PATCH, SUBSCRIPTION, Access::Admin, change)).about(
            "changeSubscription",
            "Change some of a subscription's settings",
            "Changes just the keys given, and of `headers` just those named; `null` removes one. Creates the subscription if there is none.",
        ),
        Route::new(Method::DELETE, SUBSCRIPTION, Access::Admin, delete)
            .about("deleteSubscription", "Delete a subscription", "Its backlog and its dead letters go with it.")
            .gives_other(204, "Deleted.", None)
            .refuses(&[409]),
        acting(Route::new(Method::POST, "/v1/subscriptions/{subscription}/pause", Access::Admin, pause)).about(
            "pause",
            "Pause a subscription",
            "Nothing is handed out, and the backlog builds up.",
        ),
        acting(Route::new(Method::POST, "/v1/subscriptions/{subscription}/resume", Access::Admin, resume)).about(
            "resume",
            "Resume a subscription",
            "Ends a pause, or revives a disabled or expired subscription.",
        ),
        Route::new(Method::POST, "/v1/subscriptions/{subscription}/seek", Access::Admin, seek)
            .about(
                "seek",
                "Move a subscription",
                "Replays or skips events; a seek back to finished ones skips nothing. Receipts from before it are stale.",
            )
            .takes::<SeekRequest>()
            .gives::<Sought>(200, "Done, and kept across restarts.")
            .refuses(&[409, 410, 422, 507]),
        acting(Route::new(Method::POST, "/v1/subscriptions/{subscription}/park", Access::Admin, park))
            .about("park", "Park an event", "Makes a stuck event a dead letter, which frees its key.")
            .takes::<ParkRequest>(),
    ]
}

#[derive(Serialize, ToSchema)]
struct WrittenSubscription {
    #[serde(flatten)]
    status: SubscriptionStatus,
    /// Settings that are allowed but defeat each other, in the words of `forebay check`.
    warnings: Vec<String>,
}

/// Give one of the two.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SeekRequest {
    /// `earliest`, `latest`, a past time or how long ago: the first event published at or after it comes next.
    to: Option<String>,
    /// This event comes next.
    id: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct Sought {
    #[serde(flatten)]
    status: SubscriptionStatus,
    /// The unfinished events that this seek passed over.
    skipped: u64,
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct ParkRequest {
    id: String,
}

async fn show(call: Arc<Call>) -> Answer {
    if wants_latest(&call) {
        call.app.engine.catch_up().await?;
    }
    json_answer(StatusCode::OK, &as_shown(&call, call.app.engine.subscription(&call.name)?))
}

pub(super) fn as_shown(call: &Call, mut status: SubscriptionStatus) -> SubscriptionStatus {
    if !call.may_read_events(&status.name) {
        status.redact();
    }
    status
}

async fn set(call: Arc<Call>) -> Answer {
    applied(&call, call.engine().set_subscription(&call.name, allowed_settings(&call)?).await?).await
}

async fn change(call: Arc<Call>) -> Answer {
    applied(&call, call.engine().change_subscription(&call.name, allowed_settings(&call)?).await?).await
}

fn allowed_settings(call: &Call) -> Result<Value, Problem> {
    let (mut settings, policy) = (call.json::<Table>()?, call.app.policy());
    if let Some(target) = settings.get("target").and_then(Value::as_str) {
        policy.check_target(target)?;
    }
    confine_target_ca(&mut settings, &policy.base_dir).map_err(Problem::unprocessable)?;
    Ok(settings.into())
}

async fn applied(call: &Call, applied: Applied) -> Answer {
    let engine = &call.app.engine;
    let status = match engine.subscription(&call.name) {
        // The change is stored, and must not be made a second time. The owner is only asked for the status.
        Err(forebay::Error::Elsewhere { url, .. }) if engine.config().has_shared_store() => {
            match Box::pin(call.app.peers.latest::<SubscriptionStatus>(call, &url)).await {
                Some(theirs) => theirs,
                None => engine.subscription_as_seen_here(&call.name)?,
            }
        }
        status => status?,
    };
    let warnings = engine.subscription_warnings(&call.name)?.iter().map(ToString::to_string).collect();
    json_answer(applied_status(applied), &WrittenSubscription { status, warnings })
}

async fn delete(call: Arc<Call>) -> Answer {
    // Its place and dead letters are its owner's to delete. Its settings are kept here too.
    if let Err(forebay::Error::Elsewhere { url, .. }) = call.app.engine.subscription(&call.name) {
        let answer = Box::pin(call.app.peers.forward(&call, &url)).await?;
        if call.app.engine.config().has_shared_store() {
            let _ = call.app.engine.catch_up().await;
            return Ok(answer);
        }
        if !matches!(answer.status(), StatusCode::NO_CONTENT | StatusCode::NOT_FOUND) {
            return Ok(answer);
        }
    }
    call.engine().delete_subscription(&call.name).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

async fn pause(call: Arc<Call>) -> Answer {
    json_answer(StatusCode::OK, &call.engine().pause(&call.name).await?)
}

async fn resume(call: Arc<Call>) -> Answer {
    json_answer(StatusCode::OK, &call.engine().resume(&call.name).await?)
}

async fn seek(call: Arc<Call>) -> Answer {
    let request: SeekRequest = call.json()?;
    let to = match (request.to.as_deref(), request.id) {
        (Some("earliest"), None) => SeekTo::Earliest,
        (Some("latest"), None) => SeekTo::Latest,
        (Some(time), None) => SeekTo::Time(
            parse_time(time, SystemTime::now().into())
                .map_err(|error| Problem::malformed(format!("to: {error}, or \"earliest\" or \"latest\"")))?,
        ),
        (None, Some(id)) => SeekTo::Id(id.into()),
        _ => return Err(Problem::malformed("give exactly one of to and id")),
    };
    let forebay::Sought { status, skipped, .. } = call.engine().seek_and_count(&call.name, to).await?;
    json_answer(StatusCode::OK, &Sought { status, skipped })
}

async fn park(call: Arc<Call>) -> Answer {
    json_answer(StatusCode::OK, &call.engine().park(&call.name, &call.json::<ParkRequest>()?.id).await?)
}
