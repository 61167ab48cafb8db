//! The lab: a simulated run, which touches nothing real.

use std::sync::Arc;

use forebay_lab::scenario::BUILT_IN;
use forebay_lab::{COMMANDS, LabError, Live, Report, Request, Scenario};
use http::{Method, StatusCode};
use serde::Serialize;
use tokio::sync::oneshot;
use utoipa::ToSchema;

use crate::http::{Access, Answer, Call, Problem, Route, json_answer};

pub fn routes() -> [Route; 3] {
    [
        Route::new(Method::GET, "/v1/subscriptions/{subscription}/lab", Access::ConsumeOrMonitor, measure)
            .about(
                "measureForLab",
                "Measure a subscription for the lab",
                "Its status, with the spread of its delivery times and keys and its recent failures. It holds nothing \
                 from an event.",
            )
            .gives::<Live>(200, "What a run takes as `source.live`."),
        Route::new(Method::GET, "/v1/lab", Access::Monitor, describe)
            .about("describeLab", "Describe the lab", "The scenarios that ship, and the commands that it understands.")
            .gives::<LabGuide>(200, "The scenarios and commands."),
        Route::new(Method::POST, "/v1/lab", Access::Monitor, run)
            .about(
                "runLab",
                "Run the lab",
                "Simulates a scenario after at most 100 commands. It keeps nothing: to go on, send the same commands \
                 and one more. `source` is `{\"scenario\": NAME}`, `{\"toml\": TEXT}` or `{\"live\": LIVE}`, \
                 from `GET /v1/subscriptions/{subscription}/lab`. One run goes at a time; another gets 503 at once.",
            )
            .takes::<Request>()
            .gives::<Report>(200, "What happens with the final settings.")
            .refuses(&[422, 500]),
    ]
}

#[derive(Serialize, ToSchema)]
struct LabGuide {
    scenarios: Vec<LabScenario>,
    commands: Vec<LabCommand>,
}

#[derive(Serialize, ToSchema)]
struct LabScenario {
    name: &'static str,
    description: String,
}

#[derive(Serialize, ToSchema)]
struct LabCommand {
    /// Its words; a vertical bar separates choices.
    form: &'static str,
    meaning: &'static str,
}

async fn describe(_call: Arc<Call>) -> Answer {
    let scenario = |&(name, text): &(&'static str, &str)| {
        Ok(LabScenario { name, description: Scenario::parse(text)?.description })
    };
    let scenarios = BUILT_IN.iter().map(scenario).collect::<Result<_, LabError>>().map_err(Problem::internal)?;
    let commands = COMMANDS.map(|(form, meaning)| LabCommand { form, meaning }).into();
    json_answer(StatusCode::OK, &LabGuide { scenarios, commands })
}

async fn measure(call: Arc<Call>) -> Answer {
    // A measurement takes in all the events of its topics.
    if call.is_customer_of(&call.name) {
        call.caller.check(Access::Monitor, "", None)?;
    }
    let engine = &call.app.engine;
    let workload = engine.workload(&call.name).await?;
    let mut status = engine.subscription(&call.name)?;
    status.redact();
    let topics = status.topics.iter().filter_map(|topic| engine.topic(topic).ok());
    let partitions = topics.fold(0_u32, |sum, topic| sum.saturating_add(topic.partitions)).max(1);
    json_answer(StatusCode::OK, &Live { status, partitions, workload })
}

async fn run(call: Arc<Call>) -> Answer {
    let request: Request = call.json()?;
    let turn = call.app.lab_turn.clone().try_lock_owned();
    let turn = turn.map_err(|_| Problem::unavailable("the lab is busy with another run; try again shortly"))?;
    let (sender, report) = oneshot::channel();
    // The turn lasts as long as the work, even if the client leaves. Unlike a blocking task, a thread does not delay exit.
    let work = move || {
        let report = forebay_lab::converse(&request);
        drop(turn);
        let _client_may_have_left = sender.send(report);
    };
    std::thread::Builder::new().name("lab".into()).spawn(work).map_err(Problem::internal)?;
    let report = report.await.map_err(|_| Problem::internal("the run ended without a result"))?;
    json_answer(StatusCode::OK, &report.map_err(Problem::unprocessable)?)
}
