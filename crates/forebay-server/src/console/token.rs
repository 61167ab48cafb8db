//! What the present token may do, so that the console offers nothing that would be refused.

use std::sync::Arc;

use forebay::Timestamp;
use forebay_core::names::check_name;
use http::StatusCode;
use serde::{Deserialize, Serialize};

use crate::http::{Access, Answer, Call, json_answer};

/// Without `monitor`, the overview asks for each of these subscriptions by name.
const NAMES_MAX: usize = 100;
/// With `monitor`, it fetches up to so many at once, and sorts them itself.
const FEW_MAX: usize = 1000;

#[derive(Deserialize)]
struct ScopesQuery {
    /// One to answer for, however many others there are.
    subscription: Option<String>,
}

#[derive(Default, Serialize)]
struct Scopes {
    admin: bool,
    monitor: bool,
    /// Whether it may list subscriptions.
    list: bool,
    expires_at: Option<Timestamp>,
    /// The existing subscriptions and topics that its globs match. Empty for an admin, who reaches them all.
    consume: Vec<String>,
    manage: Vec<String>,
    publish: Vec<String>,
    /// `consume` and `manage` match more than they list.
    is_partial: bool,
    /// A monitor must not fetch every subscription, or every finding.
    is_large: bool,
}

pub async fn scopes(call: Arc<Call>) -> Answer {
    let (asked, caller) = (call.query::<ScopesQuery>()?.subscription, &call.caller);
    let mut scopes = Scopes {
        admin: caller.is_admin(),
        monitor: caller.is_monitor(),
        list: call.may(Access::List, ""),
        expires_at: caller.grant().and_then(|grant| Some(grant.expiry.as_ref()?.at)),
        is_large: caller.is_monitor() && first(&call, Access::Monitor, FEW_MAX + 1).await.len() > FEW_MAX,
        ..Scopes::default()
    };
    if !scopes.admin {
        let mut names = reached(&call).await;
        scopes.is_partial = names.len() > NAMES_MAX;
        names.truncate(NAMES_MAX);
        names.extend(asked.filter(|name| scopes.is_partial && !names.contains(name)));
        let with = |access| names.iter().filter(|name| call.may(access, name)).cloned().collect();
        (scopes.consume, scopes.manage) = (with(Access::Consume), with(Access::Manage));
        if caller.grant().is_some_and(|grant| !grant.scopes.publish.is_empty() || grant.scopes.admin) {
            let topics = call.app.engine.topics().into_iter().map(|status| status.name);
            scopes.publish = topics.filter(|name| call.may(Access::Publish, name)).collect();
        }
    }
    json_answer(StatusCode::OK, &scopes)
}

/// The first subscriptions that it consumes or manages. A customer's token names its own, and so needs no search.
async fn reached(call: &Call) -> Vec<String> {
    let engine = &call.app.engine;
    let Some(scopes) = call.caller.grant().map(|grant| &grant.scopes) else { return Vec::new() };
    let mut names = [&scopes.consume[..], &scopes.manage].concat();
    if !scopes.admin && names.iter().all(|name| check_name(name).is_ok()) {
        names.sort();
        names.dedup();
        names.retain(|name| engine.subscription_definition(name).is_some() && call.may(Access::ConsumeOrManage, name));
        return names;
    }
    first(call, Access::ConsumeOrManage, NAMES_MAX + 1).await
}

async fn first(call: &Call, access: Access, limit: usize) -> Vec<String> {
    let mut query = call.caller.query(access);
    query.limit = Some(limit);
    call.app.engine.subscription_names(&query).await
}
