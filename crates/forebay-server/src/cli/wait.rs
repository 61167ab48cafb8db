//! `forebay wait`.

use std::time::Duration;

use forebay::TopicStatus;
use forebay_core::settings::{parse_duration, show_duration};
use http::StatusCode;

use super::connection::{ConnectionArgs, name};
use super::output::print;
use super::text::{ago, harmless};
use super::{CommandError, CommandResult};
use crate::client::{Client, topic_path};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// Even the shortest time-out leaves time for one look.
const TIMEOUT_MIN: Duration = Duration::from_secs(1);

#[derive(Debug, clap::Args)]
pub struct WaitArgs {
    /// The topic; neither it nor the server need be there yet
    #[arg(value_parser = name)]
    topic: String,
    /// Count only an event that is at most this old
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    since: Option<Duration>,
    /// Exit 1 after this long
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "5m")]
    timeout: Duration,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub async fn cmd_wait(args: WaitArgs) -> CommandResult {
    let client = args.connection.client()?;
    let mut obstacle = format!("the server at {} does not answer", client.url());
    let found = tokio::time::timeout(args.timeout.max(TIMEOUT_MIN), poll(&client, &args, &mut obstacle)).await;
    found.unwrap_or_else(|_| {
        Err(CommandError::failed(format!("gave up after {}: {}", show_duration(args.timeout), harmless(&obstacle))))
    })
}

async fn poll(client: &Client, args: &WaitArgs, obstacle: &mut String) -> CommandResult {
    loop {
        match client.get(&topic_path(&args.topic)).await.and_then(|reply| reply.json::<TopicStatus>()) {
            Ok(topic) if has_had_event(&topic, args.since) => return print(&format!("{}.", last_event(&topic))),
            Ok(topic) => *obstacle = last_event(&topic),
            Err(error) if error.is_outage() || error.status() == Some(StatusCode::NOT_FOUND) => {
                *obstacle = error.to_string();
            }
            Err(error) => return Err(error.into()),
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

fn has_had_event(topic: &TopicStatus, since: Option<Duration>) -> bool {
    match (topic.last_published_at, since) {
        (Some(last), Some(since)) => topic.as_of.since(last) <= since,
        (None, Some(_)) => false,
        // A broker may know that there were events, and not when.
        (last, None) => last.is_some() || topic.published > 0,
    }
}

fn last_event(topic: &TopicStatus) -> String {
    match topic.last_published_at {
        Some(last) => format!("{} had its last event {}", topic.name, ago(Some(last), topic.as_of)),
        None if topic.published > 0 => format!("{} has had events, at an unknown time", topic.name),
        None => format!("{} has never had an event", topic.name),
    }
}
