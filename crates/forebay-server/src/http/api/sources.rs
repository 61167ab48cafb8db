//! Webhooks that come in.

use std::sync::Arc;

use http::{Method, StatusCode};
use serde::Serialize;
use utoipa::ToSchema;

use super::publish::refuse_compression;
use crate::http::{Access, Answer, Call, Route, json_answer};

/// Also all that `sources_listen` serves.
pub fn routes() -> Vec<Route> {
    let receive = Route::new(Method::POST, "/in/{source}", Access::Public, receive)
        .about(
            "receiveWebhook",
            "Receive a webhook",
            "Checks the signature as the `[sources.NAME]` table says, in place of a token, and publishes the body's \
             exact bytes to the source's topic. A missing, wrong or stale signature gets 401.",
        )
        .takes_webhook()
        .gives::<Received>(200, "As durable as its topic says.")
        .refuses(&[401, 415, 422, 429, 507]);
    vec![receive]
}

#[derive(Serialize, ToSchema)]
struct Received<'a> {
    id: &'a str,
    /// It is a repeat: nothing was stored, and `id` is the first event's.
    duplicate: bool,
}

async fn receive(call: Arc<Call>) -> Answer {
    refuse_compression(&call.head.headers)?;
    let published = call.app.engine.receive(&call.id, &call.head.headers, call.body.clone()).await?;
    json_answer(StatusCode::OK, &Received { id: &published.id, duplicate: published.duplicate })
}
