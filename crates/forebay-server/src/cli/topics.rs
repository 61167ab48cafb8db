//! `forebay topics`.

use forebay::TopicStatus;
use indicatif::HumanBytes;
use serde::Deserialize;

use super::CommandResult;
use super::connection::{ConnectionArgs, name};
use super::output::{Format, fields, paragraphs, print, table};
use super::setting_args::{set, settings_table};
use super::text::{ago, count, counted, or_dash, rate};
use crate::client::topic_path;

#[derive(Debug, clap::Args)]
pub struct TopicsArgs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// List the topics
    List {
        #[command(flatten)]
        format: Format,
    },
    /// Show one topic, with its settings
    Show {
        /// The topic
        #[arg(value_parser = name)]
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Create a topic, or change just these settings
    Set {
        /// The topic
        #[arg(value_parser = name)]
        name: String,
        /// Such as retention=30d or schema=FILE. A value is JSON, TOML or else text; KEY= restores the default
        #[arg(value_name = "KEY=VALUE")]
        settings: Vec<String>,
    },
    /// Delete a topic and its events
    Delete {
        /// The topic
        #[arg(value_parser = name)]
        name: String,
    },
}

#[derive(Deserialize)]
struct Topics {
    topics: Vec<TopicStatus>,
}

pub async fn cmd_topics(args: TopicsArgs) -> CommandResult {
    let client = args.connection.client()?;
    match args.action {
        Action::List { format } => format.print(&client.get("/v1/topics").await?, list),
        Action::Show { name, format } => format.print(&client.get(&topic_path(&name)).await?, detail),
        Action::Set { name, settings } => {
            set(&client, &topic_path(&name), &format!("the topic {name}"), &settings).await
        }
        Action::Delete { name } => {
            client.delete(&topic_path(&name)).await?;
            print(&format!("Deleted the topic {name}."))
        }
    }
}

fn list(Topics { topics }: Topics) -> String {
    if topics.is_empty() {
        return "There are no topics yet. Publishing makes one: forebay publish TOPIC BODY".into();
    }
    let rows = topics.into_iter().map(|topic| {
        [
            topic.name,
            topic.backend,
            count(topic.events),
            HumanBytes(topic.bytes).to_string(),
            count(topic.published),
            rate(topic.publish_rate),
            ago(topic.last_published_at, topic.as_of),
            count(topic.subscription_count),
        ]
    });
    table(["TOPIC", "BACK END", ">HELD", ">SIZE", ">PUBLISHED", ">IN/S", "LAST EVENT", ">SUBSCRIPTIONS"], rows)
}

fn subscribers(TopicStatus { name, subscriptions, subscription_count, .. }: &TopicStatus) -> String {
    const NAMES_MAX: u64 = 50;
    match *subscription_count {
        0..=NAMES_MAX => or_dash(Some(subscriptions.join(", "))),
        many => format!("{}; list them with: forebay subscriptions status --topic {name}", count(many)),
    }
}

fn detail(topic: TopicStatus) -> String {
    let staged = if topic.staged > 0 { format!("; {} more staged", count(topic.staged)) } else { String::new() };
    let summary = fields([
        ("Topic", format!("{}{}", topic.name, if topic.declared { " (declared in the server's file)" } else { "" })),
        ("Back end", format!("{}, {}", topic.backend, counted(topic.partitions.into(), "partition"))),
        ("Holds", format!("{}, {}{staged}", counted(topic.events, "event"), HumanBytes(topic.bytes))),
        ("Published", format!("{} ever, {}/s now", count(topic.published), rate(topic.publish_rate))),
        ("Last event", ago(topic.last_published_at, topic.as_of)),
        ("Subscriptions", subscribers(&topic)),
    ]);
    paragraphs([summary, settings_table(&topic.settings, &topic.origins, |_| true)])
}
