//! What is remembered: attempts, timelines and the audit.

use std::fmt::Display;
use std::str::FromStr;
use std::sync::Arc;

use forebay::{Action, Attempt, AttemptOutcome, AttemptQuery, AuditEntry, AuditQuery, Cause, Timeline};
use http::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::parameters::{PAGE_DEFAULT, period};
use crate::http::{Access, Answer, Call, Problem, Route, json_answer};

pub fn routes() -> [Route; 3] {
    [
        Route::new(Method::GET, "/v1/subscriptions/{subscription}/attempts", Access::ConsumeOrMonitor, attempts)
            .about(
                "listAttempts",
                "List a subscription's attempts",
                "The tries that `record_attempts` asks for, newest first. A token with only `monitor` gets no `key` or \
                 `answer`, and may not ask by `key`.",
            )
            .query::<AttemptsQuery>()
            .gives::<AttemptPage>(200, "A page, which stops early at 8 MiB.")
            .gives_page()
            .refuses(&[422]),
        Route::new(Method::GET, "/v1/subscriptions/{subscription}/timeline", Access::ConsumeOrMonitor, timeline)
            .about(
                "getTimeline",
                "Show a subscription's timeline",
                "Its counts and lag in even steps, with notes of findings, audit entries and restarts.",
            )
            .query::<TimelineQuery>()
            .gives::<Timeline>(200, "The timeline.")
            .refuses(&[422]),
        Route::new(Method::GET, "/v1/audit", Access::Admin, audit)
            .about("listAudit", "List the audit", "Who did what on this server, newest first, for the last year.")
            .query::<AuditListQuery>()
            .gives::<AuditPage>(200, "A page, which stops early at 8 MiB.")
            .gives_page()
            .refuses(&[422, 500, 503]),
    ]
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct AttemptsQuery {
    /// An event's id.
    event: Option<String>,
    /// The events' key.
    key: Option<String>,
    /// `acked` or `failed`.
    #[param(inline, value_type = Option<AttemptOutcome>)]
    outcome: Option<String>,
    /// Why the try failed.
    #[param(inline, value_type = Option<Cause>)]
    cause: Option<String>,
    /// An RFC 3339 time, or how long ago, such as `12h`.
    since: Option<String>,
    /// Likewise.
    until: Option<String>,
    /// The most in the page; 100 by default.
    #[param(minimum = 1, maximum = 10_000)]
    limit: Option<usize>,
    /// The `next` of the page before.
    after: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct TimelineQuery {
    /// An RFC 3339 time, or how long ago, such as `12h`. By default an hour before `until`.
    since: Option<String>,
    /// Likewise; by default now.
    until: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
struct AuditListQuery {
    /// A topic's or a subscription's name.
    subject: Option<String>,
    /// What was done.
    #[param(inline, value_type = Option<Action>)]
    action: Option<String>,
    /// A token's name.
    actor: Option<String>,
    /// An RFC 3339 time, or how long ago, such as `12h`.
    since: Option<String>,
    /// Likewise.
    until: Option<String>,
    /// The most in the page; 100 by default.
    #[param(minimum = 1, maximum = 10_000)]
    limit: Option<usize>,
    /// The `next` of the page before.
    after: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct AttemptPage {
    attempts: Vec<Attempt>,
    #[schema(required)]
    next: Option<String>,
}

#[derive(Serialize, ToSchema)]
struct AuditPage {
    entries: Vec<AuditEntry>,
    #[schema(required)]
    next: Option<String>,
}

fn word<T: FromStr<Err: Display>>(name: &str, text: Option<String>) -> Result<Option<T>, Problem> {
    text.map(|text| text.parse().map_err(|error| Problem::unprocessable(error).within(name))).transpose()
}

async fn attempts(call: Arc<Call>) -> Answer {
    let (asked, may_read): (AttemptsQuery, _) = (call.query()?, call.may_read_events(&call.name));
    if asked.key.is_some() && !may_read {
        return Err(Problem::forbidden(format!(
            "asking by key takes a token that may read the events of {}",
            call.name
        )));
    }
    let mut query = AttemptQuery::default();
    (query.event, query.key, query.after) = (asked.event, asked.key, asked.after);
    (query.outcome, query.cause) = (word("outcome", asked.outcome)?, word("cause", asked.cause)?);
    (query.since, query.until) = period(asked.since.as_deref(), asked.until.as_deref())?;
    let mut page = call.app.engine.attempts(&call.name, query, asked.limit.unwrap_or(PAGE_DEFAULT)).await?;
    if !may_read {
        page.items.iter_mut().for_each(Attempt::redact);
    }
    json_answer(StatusCode::OK, &AttemptPage { attempts: page.items, next: page.next })
}

async fn timeline(call: Arc<Call>) -> Answer {
    let asked: TimelineQuery = call.query()?;
    let (since, until) = period(asked.since.as_deref(), asked.until.as_deref())?;
    let mut timeline = call.app.engine.timeline(&call.name, since, until).await?;
    if !call.may_read_events(&call.name) {
        timeline.redact();
    }
    if call.is_customer_of(&call.name) {
        timeline.leave_out_others();
    }
    json_answer(StatusCode::OK, &timeline)
}

async fn audit(call: Arc<Call>) -> Answer {
    let asked: AuditListQuery = call.query()?;
    let mut query = AuditQuery::default();
    (query.subject, query.actor, query.after) = (asked.subject, asked.actor, asked.after);
    query.action = word("action", asked.action)?;
    (query.since, query.until) = period(asked.since.as_deref(), asked.until.as_deref())?;
    let page = call.app.engine.audit(query, asked.limit.unwrap_or(PAGE_DEFAULT)).await?;
    json_answer(StatusCode::OK, &AuditPage { entries: page.items, next: page.next })
}
