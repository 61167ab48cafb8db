//! Webhooks that come in.

use std::sync::Arc;

use forebay::{Forebay, SourceStatus};
use http::{Method, StatusCode};
use serde::Serialize;
use utoipa::ToSchema;

use super::publish::refuse_compression;
use crate::http::metrics::{View, counters};
use crate::http::{Access, Answer, Call, Route, json_answer};

pub fn list_route() -> Route {
    Route::new(Method::GET, "/v1/sources", Access::Monitor, list)
        .about("listSources", "List sources", "Each with the counts of its webhooks since this server started.")
        .gives::<SourceList>(200, "By name.")
}

/// All that `sources_listen` serves.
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

#[derive(Serialize, ToSchema)]
struct SourceList {
    sources: Vec<SourceStatus>,
}

async fn list(call: Arc<Call>) -> Answer {
    json_answer(StatusCode::OK, &SourceList { sources: call.app.engine.sources() })
}

pub fn metrics(engine: Forebay) -> View {
    Arc::new(move |_, encoder| {
        let sources = engine.sources();
        let outcomes = sources.iter().flat_map(|source| {
            let counts = [("stored", source.stored), ("duplicate", source.duplicates), ("refused", source.refused)];
            counts.map(|(outcome, count)| ([("source", source.name.as_str()), ("outcome", outcome)], count))
        });
        counters(encoder, "forebay_source_webhooks", "Webhooks that came in, by outcome.", outcomes)?;
        let incomplete = sources.iter().map(|source| ([("source", source.name.as_str())], source.incomplete));
        counters(
            encoder,
            "forebay_source_incomplete",
            "Webhooks stored without a field whose expression failed.",
            incomplete,
        )
    })
}

async fn receive(call: Arc<Call>) -> Answer {
    refuse_compression(&call.head.headers)?;
    let published = call.app.engine.receive(&call.id, &call.head.headers, call.body.clone()).await?;
    json_answer(StatusCode::OK, &Received { id: &published.id, duplicate: published.duplicate })
}
