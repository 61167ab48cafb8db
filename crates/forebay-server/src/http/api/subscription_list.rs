//! The list of subscriptions, whichever servers own them.

use std::sync::Arc;

use axum::body::Body;
use forebay::{State, SubscriptionPage, SubscriptionQuery, SubscriptionStatus};
use futures_util::stream;
use http::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::parameters::refuse_misspelt;
use crate::http::{Access, Answer, Call, Problem, Route, json_answer, raw_json_answer};

/// A longer list without a `limit` is sent as it is made, in parts of this many.
const PART_MAX: usize = 1000;
const PARAMETERS: [&str; 6] = ["limit", "after", "topic", "state", "label", "search"];

pub fn routes() -> [Route; 1] {
    [Route::new(Method::GET, "/v1/subscriptions", Access::List, list)
        .about("listSubscriptions", "List subscriptions", "The status of each, by name, whichever server owns it. Without `monitor`, just those that the token manages or consumes.")
        .query::<ListQuery>()
        .gives::<Subscriptions>(200, "The subscriptions.")]
}

#[derive(Deserialize, IntoParams)]
struct ListQuery {
    /// The most on one page, from 1 to 10000. Without it the list is whole.
    limit: Option<usize>,
    /// An earlier page's `next`.
    after: Option<String>,
    /// Only those that read this topic.
    topic: Option<String>,
    /// Only those in this state, such as `disabled`.
    #[param(value_type = Option<String>)]
    state: Option<State>,
    /// Only those with this label, as `NAME:VALUE`. It may be repeated.
    // Only for the description: a struct cannot take a repeated name, so it is read from the pairs.
    #[param(rename = "label")]
    _label: Option<String>,
    /// Only those whose name contains this, in any letter case.
    search: Option<String>,
}

#[derive(Serialize, Deserialize, ToSchema)]
struct Subscriptions {
    subscriptions: Vec<SubscriptionStatus>,
    /// Subscriptions left out because the server that owns them did not answer.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    unreachable: Vec<String>,
    /// With `limit`: the `after` of the next page, or `null` on the last.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<String>)]
    next: Option<Option<String>>,
    /// With `limit` and `monitor`: how many subscriptions there are, whatever the query.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    total: Option<usize>,
}

fn read_query(call: &Call) -> Result<SubscriptionQuery, Problem> {
    let ListQuery { limit, after, topic, state, search, .. } = call.query()?;
    let mut query = if call.caller.is_monitor() {
        SubscriptionQuery::default()
    } else {
        call.caller.query(Access::ConsumeOrManage)
    };
    (query.limit, query.after, query.topic, query.state, query.search) = (limit, after, topic, state, search);
    refuse_misspelt(call, &PARAMETERS)?;
    for (_, label) in call.query::<Vec<(String, String)>>()?.into_iter().filter(|(name, _)| name == "label") {
        let malformed = || Problem::malformed("in the query string, `label` must be NAME:VALUE");
        let (name, value) = label.split_once(':').ok_or_else(malformed)?;
        query.labels.push((name.into(), value.into()));
    }
    Ok(query)
}

async fn list(call: Arc<Call>) -> Answer {
    let (mut query, engine) = (read_query(&call)?, &call.app.engine);
    if engine.health().starting {
        engine.catch_up().await?;
    }
    let limit = query.limit;
    if limit.is_none() && engine.elsewhere().is_empty() {
        query.limit = Some(PART_MAX);
    }
    let page = engine.list_subscriptions(&query).await?;
    if limit.is_none() && page.next.is_some() {
        return Ok(raw_json_answer(StatusCode::OK, in_parts(call, query, page)));
    }
    let SubscriptionPage { subscriptions, elsewhere, mut next, total, .. } = page;
    let mut subscriptions = Vec::from_iter(subscriptions.into_iter().map(|status| call.shown(status)));
    let (others, unreachable) = call.app.peers.gather::<Subscriptions>(&call, elsewhere).await;
    for other in others {
        subscriptions.extend(other.subscriptions);
        next = next.into_iter().chain(other.next.flatten()).min();
    }
    subscriptions.sort_by(|one, other| one.name.cmp(&other.name));
    subscriptions.dedup_by(|one, other| one.name == other.name);
    // Past the end of one server's page, that server's subscriptions would be missing.
    subscriptions.retain(|status| next.as_ref().is_none_or(|next| status.name <= *next));
    if let Some(limit) = limit.filter(|limit| subscriptions.len() > *limit) {
        subscriptions.truncate(limit);
        next = subscriptions.last().map(|last| last.name.clone());
    }
    json_answer(
        StatusCode::OK,
        &Subscriptions {
            subscriptions,
            unreachable,
            next: limit.map(|_| next),
            total: limit.filter(|_| call.caller.is_monitor()).map(|_| total),
        },
    )
}

/// The whole list of a hundred thousand would take more memory than running them.
fn in_parts(call: Arc<Call>, query: SubscriptionQuery, first: SubscriptionPage) -> Body {
    let start = (Some(first), br#"{"subscriptions":["#.to_vec(), false);
    Body::from_stream(stream::try_unfold(start, move |(page, mut part, mut has_items)| {
        let (call, mut query) = (call.clone(), query.clone());
        async move {
            let Some(SubscriptionPage { subscriptions, next, .. }) = page else { return Ok(None) };
            for status in subscriptions {
                part.extend(std::mem::replace(&mut has_items, true).then_some(b','));
                serde_json::to_writer(&mut part, &call.shown(status))?;
            }
            query.after = next;
            let page = match query.after {
                Some(_) => Some(call.app.engine.list_subscriptions(&query).await?),
                None => None,
            };
            part.extend(if page.is_none() { &b"]}"[..] } else { &[] });
            Ok::<_, axum::BoxError>(Some((part, (page, Vec::new(), has_items))))
        }
    }))
}
