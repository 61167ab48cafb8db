//! Subscriptions: their settings, their status, and what an operator does to them.

use std::sync::Arc;
use std::time::SystemTime;

use axum::response::IntoResponse;
use forebay::{Applied, Attempt, SeekTo, SubscriptionStatus, Table};
use forebay_core::time::parse_time;
use http::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::shapes::{SubscriptionSettings, applied_status};
use crate::config::confine_target_ca;
use crate::http::forward::wants_latest;
use crate::http::managing::{ManagedChange, without_others};
use crate::http::{Access, Answer, Call, Problem, Route, json_answer};

const SUBSCRIPTION: &str = "/v1/subscriptions/{subscription}";

pub fn routes() -> [Route; 9] {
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
        setting(Route::new(Method::PUT, SUBSCRIPTION, Access::Manage, set)).about(
            "setSubscription",
            "Create or replace a subscription",
            "Replaces its settings and keeps its place. A `target` must be within `allowed_targets`. With `manage`, \
             the keys that the token may not set stay as they are.",
        ),
        setting(Route::new(Method::PATCH, SUBSCRIPTION, Access::Manage, change)).about(
            "changeSubscription",
            "Change some of a subscription's settings",
            "Changes just the keys given, and of `headers` just those named; `null` removes one. Creates the subscription if there is none.",
        ),
        Route::new(Method::DELETE, SUBSCRIPTION, Access::Manage, delete)
            .about("deleteSubscription", "Delete a subscription", "Its backlog and its dead letters go with it.")
            .gives_other(204, "Deleted.", None)
            .refuses(&[409]),
        acting(Route::new(Method::POST, "/v1/subscriptions/{subscription}/pause", Access::Manage, pause)).about(
            "pause",
            "Pause a subscription",
            "Nothing is handed out, and the backlog builds up.",
        ),
        acting(Route::new(Method::POST, "/v1/subscriptions/{subscription}/resume", Access::Manage, resume)).about(
            "resume",
            "Resume a subscription",
            "Ends a pause, or revives a disabled or expired subscription.",
        ),
        Route::new(Method::POST, "/v1/subscriptions/{subscription}/seek", Access::Manage, seek)
            .about(
                "seek",
                "Move a subscription",
                "Replays or skips events; a seek back to finished ones skips nothing. Receipts from before it are stale.",
            )
            .takes::<SeekRequest>()
            .gives::<Sought>(200, "Done, and kept across restarts.")
            .refuses(&[409, 410, 422, 507]),
        acting(Route::new(Method::POST, "/v1/subscriptions/{subscription}/park", Access::Manage, park))
            .about("park", "Park an event", "Makes a stuck event a dead letter, which frees its key.")
            .takes::<ParkRequest>(),
        Route::new(Method::POST, "/v1/subscriptions/{subscription}/test", Access::ConsumeOrManage, test)
            .about(
                "testDelivery",
                "Send a test delivery",
                "Pushes one made-up event to the target, signed and guarded as any push is, even while the subscription \
                 is paused or disabled. It is not retried, counted or recorded. One goes at a time.",
            )
            .takes::<TestRequest>()
            .gives::<Attempt>(200, "How the try went, also if it failed.")
            .refuses(&[409]),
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

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TestRequest {}

async fn show(call: Arc<Call>) -> Answer {
    if wants_latest(&call) {
        call.app.engine.catch_up().await?;
    }
    json_answer(StatusCode::OK, &call.shown(call.app.engine.subscription(&call.name)?))
}

async fn set(call: Arc<Call>) -> Answer {
    applied(&call, call.engine().set_subscription(&call.name, allowed_settings(&call).await?).await).await
}

async fn change(call: Arc<Call>) -> Answer {
    applied(&call, call.engine().change_subscription(&call.name, allowed_settings(&call).await?).await).await
}

async fn allowed_settings(call: &Call) -> Result<Value, Problem> {
    let (mut settings, policy) = (call.json::<Table>()?, call.app.policy());
    if let Some(target) = settings.get("target").and_then(Value::as_str) {
        policy.check_target(target)?;
    }
    if call.caller.is_admin() {
        confine_target_ca(&mut settings, &policy.base_dir).map_err(Problem::unprocessable)?;
        return Ok(settings.into());
    }
    call.catch_up_with_shared_store().await?;
    let (caller, name, engine) = (&call.caller, &call.name, &call.app.engine);
    let (config, definition) = (engine.config(), engine.subscription_definition(name));
    let (present, replaces) = (definition.as_deref(), call.head.method == Method::PUT);
    caller.check(Access::Manage, name, present.map(|present| present.settings()))?;
    Ok(ManagedChange { caller, config: &config, name, present, replaces }.confine(settings)?.into())
}

async fn applied(call: &Call, applied: forebay::Result<Applied>) -> Answer {
    let is_monitor = call.caller.is_monitor();
    let applied = applied.map_err(|error| if is_monitor { error } else { without_others(error, &call.name) })?;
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
    let mut warnings = engine.subscription_warnings(&call.name)?;
    // What is said of a topic or of `history` may name the topic's other subscriptions.
    warnings
        .retain(|it| is_monitor || matches!(&it.path[..], [_, whose, key] if *whose == call.name && key != "history"));
    let (status, warnings) = (call.shown(status), warnings.iter().map(ToString::to_string).collect());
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
    json_answer(StatusCode::OK, &call.shown(call.engine().pause(&call.name).await?))
}

async fn resume(call: Arc<Call>) -> Answer {
    json_answer(StatusCode::OK, &call.shown(call.engine().resume(&call.name).await?))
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
        (None, Some(_)) if call.caller.pins().next().is_some() => {
            return Err(Problem::forbidden("a token that is pinned by a `match` may seek to a time, and not to an id"));
        }
        (None, Some(id)) => SeekTo::Id(id.into()),
        _ => return Err(Problem::malformed("give exactly one of to and id")),
    };
    let forebay::Sought { status, skipped, .. } = call.engine().seek_and_count(&call.name, to).await?;
    json_answer(StatusCode::OK, &Sought { status: call.shown(status), skipped })
}

async fn park(call: Arc<Call>) -> Answer {
    let id = call.json::<ParkRequest>()?.id;
    match call.engine().park(&call.name, &id).await {
        // Another customer's event counts as finished, and must look like one that was never published.
        Err(forebay::Error::NotFound(_) | forebay::Error::Conflict(_)) if call.is_customer_of(&call.name) => Err(
            Problem::new(StatusCode::NOT_FOUND, format!("{} has no unfinished event with the id {id:?}", call.name)),
        ),
        parked => json_answer(StatusCode::OK, &call.shown(parked?)),
    }
}

async fn test(call: Arc<Call>) -> Answer {
    call.json::<TestRequest>()?;
    json_answer(StatusCode::OK, &call.engine().test_delivery(&call.name).await?)
}
