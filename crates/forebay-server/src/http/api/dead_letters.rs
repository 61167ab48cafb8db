//! Reading a subscription's dead letters.

use std::sync::Arc;

use forebay::{ErrorGroup, Timestamp, wire};
use http::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::parameters::PAGE_DEFAULT;
use super::selection::{listed, with_selection};
use super::shapes::{Encoding, EncodingQuery, Event, object_answer, page_answer};
use crate::http::{Access, Answer, Call, Route, json_answer};

const DEAD_LETTERS: &str = "/v1/subscriptions/{subscription}/dead-letters";

pub fn routes() -> [Route; 3] {
    [
        Route::new(Method::GET, DEAD_LETTERS, Access::Consume, list)
            .about(
                "listDeadLetters",
                "List dead letters",
                "The selected ones, or all, each with its attempts and its last error.",
            )
            .query::<PageQuery>()
            .gives_page()
            .gives::<DeadLetterPage>(200, "A page, which stops early once its bodies reach 8 MiB.")
            .refuses(&[422]),
        Route::new(Method::GET, "/v1/subscriptions/{subscription}/dead-letters/summary", Access::Consume, summary)
            .about(
                "summarizeDeadLetters",
                "Summarise dead letters",
                "By cause, status and error. Errors that differ only in numbers and ids are one group.",
            )
            .query::<SummaryQuery>()
            .gives::<Summary>(200, "The groups.")
            .refuses(&[422]),
        Route::new(Method::GET, "/v1/subscriptions/{subscription}/dead-letters/{id}", Access::Consume, show)
            .about("getDeadLetter", "Show a dead letter", "By its event's id.")
            .query::<EncodingQuery>()
            .gives_page()
            .gives::<DeadLetter>(200, "The dead letter."),
    ]
}

with_selection! {
    param;
    #[derive(Deserialize, IntoParams)]
    struct PageQuery {
        /// The events' ids, with commas between them.
        ids: Option<String>,
        /// The most dead letters in the page; 100 by default.
        #[param(minimum = 1, maximum = 10_000)]
        limit: Option<usize>,
        /// A page's `next`.
        after: Option<String>,
        /// `base64` gives every body in that form.
        #[param(inline)]
        encoding: Option<Encoding>,
    }
}

with_selection! {
    param;
    #[derive(Deserialize, IntoParams)]
    struct SummaryQuery {
        /// The events' ids, with commas between them.
        ids: Option<String>,
    }
}

#[derive(ToSchema)]
#[expect(dead_code)]
struct DeadLetterPage {
    events: Vec<DeadLetter>,
    #[schema(required)]
    next: Option<String>,
}

#[derive(ToSchema)]
#[expect(dead_code)]
struct DeadLetter {
    #[serde(flatten)]
    event: Event,
    attempts: u32,
    /// The last error.
    error: String,
    /// Null for a letter of an older release whose `error` does not show it.
    #[schema(required)]
    cause: Option<forebay::Cause>,
    /// The HTTP status of the last answer, if there was one.
    #[schema(required)]
    status: Option<u16>,
    failed_at: Timestamp,
}

#[derive(Serialize, ToSchema)]
struct Summary {
    /// The largest first.
    groups: Vec<ErrorGroup>,
    total: u64,
    /// When the counting began. As an action's `until`, it leaves out letters that came later.
    as_of: Timestamp,
}

async fn list(call: Arc<Call>) -> Answer {
    let query: PageQuery = call.query()?;
    let (selection, limit) = (query.selection(listed(query.ids.as_deref()))?, query.limit.unwrap_or(PAGE_DEFAULT));
    let page = call.app.engine.select_dead_letters(&call.name, &selection, query.after.as_deref(), limit).await?;
    let base64 = query.encoding.is_some();
    let write =
        move |out: &mut Vec<u8>, letter: &forebay::DeadLetter| wire::write_dead_letter_fields(out, letter, base64);
    Ok(page_answer(&call.name, page, |letter| letter.event.body.len(), write).await)
}

async fn show(call: Arc<Call>) -> Answer {
    let query: EncodingQuery = call.query()?;
    let letter = call.app.engine.dead_letter(&call.name, &call.id).await?;
    Ok(object_answer(|out| wire::write_dead_letter_fields(out, &letter, query.encoding.is_some())))
}

async fn summary(call: Arc<Call>) -> Answer {
    let query: SummaryQuery = call.query()?;
    let selection = query.selection(listed(query.ids.as_deref()))?;
    let forebay::Summary { groups, total, as_of, .. } =
        call.app.engine.summarize_dead_letters(&call.name, &selection).await?;
    json_answer(StatusCode::OK, &Summary { groups, total, as_of })
}
