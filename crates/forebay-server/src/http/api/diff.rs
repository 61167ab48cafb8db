//! What a configuration file would change here.

use std::sync::Arc;

use forebay::compute::{self, Subject};
use forebay::{Difference, Error, SettingError, Table};
use http::{Method, StatusCode};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::http::{Access, Answer, Call, Problem, Route, json_answer};

pub fn routes() -> [Route; 1] {
    [Route::new(Method::POST, "/v1/diff", Access::Admin, diff)
        .about(
            "diff",
            "Compare a configuration",
            "What a reload would change if the server's file held these tables, with a warning where that would drop \
             events. It changes nothing, substitutes no variable and reads no file.",
        )
        .takes_file::<DiffRequest>()
        .gives::<DiffAnswer>(200, "The differences, or why a reload would be refused.")]
}

#[derive(Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct DiffRequest {
    /// The tables of a `forebay.toml`, with each `schema` as its document.
    #[schema(value_type = Object)]
    pub config: Table,
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub struct DiffAnswer {
    pub differences: Vec<Difference>,
    /// The changes that a reload leaves for the next start.
    pub after_restart: Vec<String>,
    /// If there are any, a reload would change nothing, and the other lists are empty.
    pub refusals: Vec<RefusedSetting>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct RefusedSetting {
    /// Such as `["topics", "orders", "partitions"]`.
    pub path: Vec<String>,
    pub message: String,
}

async fn diff(call: Arc<Call>) -> Answer {
    let (request, running) = (call.clone(), call.app.running.read().clone());
    let reading = move || request.json::<DiffRequest>().map(|request| running.compare(request.config));
    let mut proposal = match compute::run_long(Subject::new("settings", "diff"), reading).await? {
        Ok(proposal) => proposal,
        Err(errors) => return refused(errors),
    };
    let differences = match call.app.engine.diff(std::mem::take(&mut proposal.engine)).await {
        Ok(differences) => proposal.differences_with(differences),
        Err(Error::Settings(errors)) => return refused(errors),
        Err(error) => return Err(Problem::from(error)),
    };
    json_answer(
        StatusCode::OK,
        &DiffAnswer { differences, after_restart: proposal.after_restart, refusals: Vec::new() },
    )
}

fn refused(errors: Vec<SettingError>) -> Answer {
    let refusals = errors.into_iter().map(|error| RefusedSetting { path: error.path, message: error.message });
    json_answer(StatusCode::OK, &DiffAnswer { refusals: refusals.collect(), ..DiffAnswer::default() })
}
