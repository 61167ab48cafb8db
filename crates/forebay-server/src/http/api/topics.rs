//! Topics: their settings, their status, and a look at their events.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::response::IntoResponse;
use forebay::{Applied, Attempt, Browse, Selection, Timestamp, TopicStatus, wire};
use http::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::parameters::{PAGE_DEFAULT, period};
use super::shapes::{Encoding, EncodingQuery, Event, TopicSettings, applied_status, object_answer, page_answer};
use crate::config::inline_schema;
use crate::http::{Access, Answer, Call, Problem, Route, json_answer};

const TOPIC: &str = "/v1/topics/{topic}";

pub fn routes() -> [Route; 7] {
    let setting = |route: Route| {
        let route = route.takes::<TopicSettings>().refuses(&[409, 422, 507]);
        route.gives::<WrittenTopic>(201, "Created.").gives::<WrittenTopic>(200, "Changed.")
    };
    [
        Route::new(Method::GET, "/v1/topics", Access::Monitor, list)
            .about("listTopics", "List topics", "The status of each, by name.")
            .gives::<Topics>(200, "The topics."),
        Route::new(Method::GET, TOPIC, Access::Monitor, show)
            .about("getTopic", "Show a topic", "Its counts, and its settings with where each came from.")
            .gives::<TopicStatus>(200, "Its status."),
        setting(Route::new(Method::PUT, TOPIC, Access::Admin, set)).about(
            "setTopic",
            "Create or replace a topic",
            "Replaces its settings and keeps its events. `schema` is the JSON Schema itself, or a file in the folder of \
             the server's configuration.",
        ),
        setting(Route::new(Method::PATCH, TOPIC, Access::Admin, change)).about(
            "changeTopic",
            "Change some of a topic's settings",
            "Changes just the keys given; `null` removes one. Creates the topic if there is none.",
        ),
        Route::new(Method::DELETE, TOPIC, Access::Admin, delete)
            .about("deleteTopic", "Delete a topic", "Its unfinished events count as lost in each subscription.")
            .gives_other(204, "Deleted.", None)
            .refuses(&[409, 422]),
        Route::new(Method::GET, "/v1/topics/{topic}/events", Access::Admin, browse)
            .about("listEvents", "List or search a topic's events", "Oldest first, consuming nothing. The list ends with an empty page whose `next` is `null`; to follow the \
                 topic, ask again with the same `after`. A search looks through a bounded amount for each page, so \
                 a page may be empty and still have a `next`.")
            .query::<BrowseQuery>()
            .gives_page()
            .gives::<EventPage>(200, "A page, which stops early once its bodies reach 8 MiB.")
            .refuses(&[422]),
        Route::new(Method::GET, "/v1/topics/{topic}/events/{id}", Access::Admin, trace)
            .about("traceEvent", "Trace an event", "The event, where it stands with each subscription, and their recorded tries of it.")
            .query::<EncodingQuery>()
            .gives::<Trace>(200, "The event.")
            .refuses(&[422]),
    ]
}

#[derive(Serialize, ToSchema)]
struct Topics {
    topics: Vec<TopicStatus>,
}

#[derive(Serialize, ToSchema)]
struct WrittenTopic {
    #[serde(flatten)]
    status: TopicStatus,
    /// Settings that are allowed but defeat each other, in the words of `forebay check`.
    warnings: Vec<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct BrowseQuery {
    /// The most events in the page; 100 by default.
    #[param(minimum = 1, maximum = 10_000)]
    limit: Option<usize>,
    /// A page's `next`, or an event's id.
    after: Option<String>,
    /// `true` gives the newest events. If they do not all fit a page, the oldest are left out.
    last: Option<bool>,
    /// Searches for the events with this key.
    key: Option<String>,
    /// Searches from this time on: RFC 3339, or how long ago.
    since: Option<String>,
    /// Searches up to this time, inclusive.
    until: Option<String>,
    /// Searches for the events that this CEL expression accepts.
    filter: Option<String>,
    /// `base64` gives every body in that form.
    #[param(inline)]
    encoding: Option<Encoding>,
}

impl BrowseQuery {
    fn selection(&self) -> Result<Selection, Problem> {
        let mut selection = Selection::default();
        (selection.key, selection.filter) = (self.key.clone(), self.filter.clone());
        (selection.since, selection.until) = period(self.since.as_deref(), self.until.as_deref())?;
        Ok(selection)
    }
}

#[derive(ToSchema)]
#[expect(dead_code)]
struct EventPage {
    events: Vec<Event>,
    #[schema(required)]
    next: Option<String>,
}

#[derive(ToSchema)]
#[expect(dead_code)]
struct Trace {
    #[serde(flatten)]
    event: Event,
    subscriptions: Vec<Whereabouts>,
}

/// Where one event stands with one subscription.
#[derive(Serialize, Deserialize, ToSchema)]
struct Whereabouts {
    name: String,
    /// The ledger count that it is in, such as `lag`, `pending`, `acked` or `dead`. Also `finished` where it is
    /// not known how, `not-received` if the subscription began after it, and `unknown` if it cannot be asked now.
    state: String,
    in_flight: bool,
    /// Attempts spent.
    attempts: u32,
    /// The last error.
    #[schema(required)]
    error: Option<String>,
    /// When it is next tried, if it is delayed or waits for a retry.
    #[schema(required)]
    due_at: Option<Timestamp>,
    /// The id of the unfinished event at the head of its key's queue, if it waits for that.
    #[schema(required)]
    behind: Option<String>,
    /// Its recorded tries, oldest first.
    history: Vec<Attempt>,
}

/// What is read of another server's trace.
#[derive(Deserialize)]
struct PeerTrace {
    subscriptions: Vec<Whereabouts>,
}

impl From<forebay::Whereabouts> for Whereabouts {
    fn from(whereabouts: forebay::Whereabouts) -> Self {
        let forebay::Whereabouts { subscription, state, in_flight, attempts, error, due_at, behind, history, .. } =
            whereabouts;
        Self {
            name: subscription,
            state: state.into(),
            in_flight,
            attempts,
            error,
            due_at,
            behind: behind.map(Into::into),
            history,
        }
    }
}

async fn list(call: Arc<Call>) -> Answer {
    if call.app.engine.health().starting {
        call.app.engine.catch_up().await?;
    }
    json_answer(StatusCode::OK, &Topics { topics: call.app.engine.topics() })
}

async fn show(call: Arc<Call>) -> Answer {
    json_answer(StatusCode::OK, &call.app.engine.topic(&call.name)?)
}

async fn set(call: Arc<Call>) -> Answer {
    applied(&call, call.engine().set_topic(&call.name, settings(&call)?).await?)
}

async fn change(call: Arc<Call>) -> Answer {
    applied(&call, call.engine().change_topic(&call.name, settings(&call)?).await?)
}

fn settings(call: &Call) -> Result<serde_json::Value, Problem> {
    let mut settings = call.json()?;
    inline_schema(&mut settings, &call.app.policy().base_dir).map_err(Problem::unprocessable)?;
    Ok(settings.into())
}

fn applied(call: &Call, applied: Applied) -> Answer {
    let status = call.app.engine.topic(&call.name)?;
    let warnings = call.app.engine.topic_warnings(&call.name)?.iter().map(ToString::to_string).collect();
    json_answer(applied_status(applied), &WrittenTopic { status, warnings })
}

async fn delete(call: Arc<Call>) -> Answer {
    call.engine().delete_topic(&call.name).await?;
    Ok(StatusCode::NO_CONTENT.into_response())
}

async fn browse(call: Arc<Call>) -> Answer {
    let query: BrowseQuery = call.query()?;
    let (selection, limit) = (query.selection()?, query.limit.unwrap_or(PAGE_DEFAULT));
    let (engine, is_search) = (&call.app.engine, selection != Selection::default());
    let page = match (query.after, query.last.unwrap_or_default()) {
        (None, true) if !is_search => engine.browse(&call.name, Browse::Last, limit).await?.ended_if_empty(),
        (Some(_), true) => return Err(Problem::malformed("give either after or last, not both")),
        (None, true) => return Err(Problem::malformed("a search goes from the oldest event on, so it takes no last")),
        (after, false) if is_search => engine.search(&call.name, &selection, after.as_deref(), limit).await?,
        (after, false) => {
            engine.browse(&call.name, after.map_or(Browse::FromStart, Browse::After), limit).await?.ended_if_empty()
        }
    };
    let (topic, base64) = (call.name.clone(), query.encoding.is_some());
    Ok(page_answer(
        &call.name,
        page,
        |event| event.body.len(),
        move |out, event| wire::write_event_fields(out, event, &topic, base64),
    )
    .await)
}

async fn trace(call: Arc<Call>) -> Answer {
    let query: EncodingQuery = call.query()?;
    let (engine, peers) = (&call.app.engine, &call.app.peers);
    let elsewhere = engine.subscribers_elsewhere(&call.name);
    let (trace, (theirs, _)) = tokio::join!(engine.trace(&call.name, &call.id), peers.gather_from(&call, &elsewhere));
    let trace = match (trace, theirs.first()) {
        // Its topic has let it go, and it is a dead letter of another server's subscription.
        (Err(forebay::Error::NotFound(_)), Some((url, _))) => return Box::pin(peers.forward(&call, url)).await,
        (trace, _) => trace?,
    };
    let mut by_name = BTreeMap::new();
    for (url, PeerTrace { subscriptions }) in theirs {
        let owned = subscriptions.into_iter().filter(|theirs| elsewhere.get(&theirs.name) == Some(&url));
        by_name.extend(owned.map(|theirs| (theirs.name.clone(), theirs)));
    }
    let from_owner = |ours: forebay::Whereabouts| by_name.remove(&ours.subscription).unwrap_or_else(|| ours.into());
    let subscriptions: Vec<Whereabouts> = trace.subscriptions.into_iter().map(from_owner).collect();
    Ok(object_answer(|out| {
        wire::write_event_fields(out, &trace.event, &call.name, query.encoding.is_some());
        wire::write_field(out, "subscriptions", &subscriptions);
    }))
}
