//! Redriving, purging and replaying what a selection takes, and stopping a repair.

use std::sync::Arc;

use forebay::{Bytes, RepairStatus, Timestamp};
use http::{Method, StatusCode};
use serde::Serialize;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use super::selection::{Field, with_action};
use super::shapes::{even_if_null, event_body};
use crate::http::{Access, Answer, Call, Problem, Route, json_answer};

const GOES_ON: &str = "Done, or going on in the background if the answer has `repair`.";

pub fn routes() -> [Route; 4] {
    [
        Route::new(Method::POST, "/v1/subscriptions/{subscription}/dead-letters/redrive", Access::Consume, redrive)
            .about(
                "redrive",
                "Redrive dead letters",
                "The selected ones, or all, to this subscription alone, with their attempts afresh.",
            )
            .takes::<RedriveRequest>()
            .gives::<Redriven>(200, GOES_ON)
            .refuses(&[409, 410, 422, 507]),
        Route::new(Method::DELETE, "/v1/subscriptions/{subscription}/dead-letters", Access::Consume, purge)
            .about("purge", "Purge dead letters", "The selected ones, or all. The ledger then counts them as discarded.")
            .takes::<PurgeRequest>()
            .gives::<Purged>(200, "Done.")
            .refuses(&[409, 422, 507]),
        Route::new(Method::POST, "/v1/subscriptions/{subscription}/replay", Access::Manage, replay)
            .about(
                "replay",
                "Replay finished events",
                "To this subscription alone. Its position, backlog and retries stay as they are. Needs `since` or `ids`.",
            )
            .takes::<ReplayRequest>()
            .gives::<Replayed>(200, GOES_ON)
            .refuses(&[409, 422, 507]),
        Route::new(Method::DELETE, "/v1/subscriptions/{subscription}/repairs/{id}", Access::ConsumeOrManage, stop)
            .about("stopRepair", "Stop a repair", "What it has already put in the backlog is still delivered.")
            .gives::<RepairStatus>(200, "The repair as it stood."),
    ]
}

with_action! {
    /// Every field of the selection that is given must hold. With none, all dead letters are taken.
    struct RedriveRequest<'a> {
        /// The most events a second.
        #[schema(value_type = f64, required = false)]
        #[serde(default)]
        rate: Field,
        /// With exactly one id: a body, as JSON, that replaces the event's for this subscription alone.
        #[serde(borrow, default, deserialize_with = "even_if_null")]
        #[schema(value_type = Option<serde_json::Value>)]
        data: Option<&'a RawValue>,
        /// A replacing body, as text.
        text: Option<String>,
        /// A replacing body, as any bytes.
        base64: Option<String>,
        /// Of a replacing body; by default the event's own.
        content_type: Option<String>,
    }
}

with_action! {
    /// Every field of the selection that is given must hold. With none, all dead letters are taken.
    struct PurgeRequest {}
}

with_action! {
    /// Every field of the selection that is given must hold. `error`, `cause`, `status` and `group` are refused.
    struct ReplayRequest {
        /// The most events a second.
        #[schema(value_type = f64, required = false)]
        #[serde(default)]
        rate: Field,
    }
}

#[derive(Serialize, ToSchema)]
struct Redriven {
    /// How many were selected.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    redriven: Option<u64>,
    /// The count, after a dry run.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    selected: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    repair: Option<RepairStatus>,
}

#[derive(Serialize, ToSchema)]
struct Purged {
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    purged: Option<u64>,
    /// The count, after a dry run.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    selected: Option<u64>,
}

#[derive(Serialize, ToSchema)]
struct Replayed {
    /// How many were selected.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    replayed: Option<u64>,
    /// The count, after a dry run.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    selected: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    repair: Option<RepairStatus>,
    /// Only if the range reaches back past what is kept: the time of the oldest event that is.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    kept_since: Option<Timestamp>,
    /// Says so in words. A customer gets this without `kept_since`.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(nullable = false)]
    warning: Option<String>,
}

/// The count as what was done, or else as what a dry run selected.
fn counts(count: u64, is_dry_run: bool) -> (Option<u64>, Option<u64>) {
    if is_dry_run { (None, Some(count)) } else { (Some(count), None) }
}

async fn redrive(call: Arc<Call>) -> Answer {
    let mut request: RedriveRequest = call.json()?;
    let (selection, mut options) = request.action()?;
    (options.rate, options.content_type) = (request.rate.rate()?, request.content_type);
    if request.data.is_some() || request.text.is_some() || request.base64.is_some() {
        let definition = call.app.engine.subscription_definition(&call.name);
        let topic = definition.as_ref().and_then(|definition| definition.settings().retry.dead_letter_topic.as_ref());
        // A replacement that fails again would be published there.
        if topic.is_some_and(|topic| call.is_customer_of(&call.name) && !call.may(Access::Publish, topic)) {
            return Err(Problem::forbidden("a new body takes `publish` for the subscription's dead_letter_topic"));
        }
        let copy = |json: &str| Bytes::copy_from_slice(json.as_bytes());
        options.body = Some(event_body(request.data, request.text, request.base64, copy)?.0);
    }
    let is_dry_run = options.dry_run;
    let repaired = call.engine().redrive_selected(&call.name, selection, options).await?;
    let (redriven, selected) = counts(repaired.selected, is_dry_run);
    json_answer(StatusCode::OK, &Redriven { redriven, selected, repair: repaired.repair })
}

async fn purge(call: Arc<Call>) -> Answer {
    let (selection, options) = call.json::<PurgeRequest>()?.action()?;
    let is_dry_run = options.dry_run;
    let repaired = call.engine().purge_selected(&call.name, selection, options).await?;
    let (purged, selected) = counts(repaired.selected, is_dry_run);
    json_answer(StatusCode::OK, &Purged { purged, selected })
}

async fn replay(call: Arc<Call>) -> Answer {
    let mut request: ReplayRequest = call.json()?;
    let (selection, mut options) = request.action()?;
    options.rate = request.rate.rate()?;
    let is_dry_run = options.dry_run;
    let repaired = call.engine().replay(&call.name, selection, options).await?;
    let ((replayed, selected), kept_since) = (counts(repaired.selected, is_dry_run), repaired.kept_since);
    let reaches_back = kept_since.is_some();
    // The oldest event may be another customer's.
    let kept_since = kept_since.filter(|_| !call.is_customer_of(&call.name));
    let gone = kept_since.map_or_else(|| "the oldest events".into(), |time| format!("events from before {time}"));
    let warning = reaches_back.then(|| format!("the range reaches back past what is kept: {gone} cannot be replayed"));
    json_answer(StatusCode::OK, &Replayed { replayed, selected, repair: repaired.repair, kept_since, warning })
}

async fn stop(call: Arc<Call>) -> Answer {
    json_answer(StatusCode::OK, &call.engine().stop_repair(&call.name, &call.id).await?)
}
