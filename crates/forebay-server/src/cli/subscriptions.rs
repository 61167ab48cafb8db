//! `forebay subscriptions`.

use forebay::SubscriptionStatus;
use http::Method;
use serde::Deserialize;
use serde_json::json;

use super::CommandResult;
use super::connection::{ConnectionArgs, name};
use super::endpoints::{cmd_rotate_secret, cmd_test};
use super::output::{Format, print};
use super::repair::{ReplayArgs, cmd_replay, cmd_stop};
use super::selection_args;
use super::setting_args::set;
use super::status::{StatusArgs, cmd_status};
use super::text::{counted, harmless, word};
use super::timeline::{TimelineArgs, cmd_timeline};
use crate::client::{Client, Reply, subscription_path};

#[derive(Debug, clap::Args)]
pub struct SubscriptionsArgs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Show lag, pending events, dead letters and the time until loss
    #[command(visible_alias = "list")]
    Status(StatusArgs),
    /// Show counts and lag over time, with findings, changes and restarts
    Timeline(TimelineArgs),
    /// Create a subscription, or change just these settings
    Set {
        #[command(flatten)]
        subscription: Named,
        /// Such as topics=a,b, target=URL or 'match={customer="42"}'. A value is JSON, TOML or else text; KEY= restores the default
        #[arg(value_name = "KEY=VALUE")]
        settings: Vec<String>,
    },
    /// Delete a subscription, with its backlog and dead letters
    Delete(Named),
    /// Stop deliveries; the backlog is kept
    Pause(Named),
    /// Start deliveries again, after a pause or an expiry, or to a disabled endpoint
    Resume(Named),
    /// Push one made-up event to its target, and say how that went; exit 1 if it fails
    Test {
        #[command(flatten)]
        subscription: Named,
        #[command(flatten)]
        format: Format,
    },
    /// Give it a new signing secret, and print that
    RotateSecret {
        #[command(flatten)]
        subscription: Named,
        /// How long the earlier secret signs too
        #[arg(long, value_name = "DURATION", default_value = "24h")]
        overlap: String,
        #[command(flatten)]
        format: Format,
    },
    /// Move a subscription back to replay events, or forward to skip them
    Seek {
        #[command(flatten)]
        subscription: Named,
        /// `earliest`, `latest`, a time such as 2026-01-31T09:00:00Z, or how long ago, such as 12h
        #[arg(value_parser = seek_to, required_unless_present = "id", conflicts_with = "id")]
        to: Option<String>,
        /// Go to this event, which is the next one delivered
        #[arg(long)]
        id: Option<String>,
    },
    /// Deliver finished events again, leaving the backlog and retries as they are
    Replay(ReplayArgs),
    /// Stop a redrive or a replay that is going on in the background
    StopRepair {
        #[command(flatten)]
        subscription: Named,
        /// The repair's id, as the subscription's status shows it
        id: String,
        #[command(flatten)]
        format: Format,
    },
    /// Make a stuck event a dead letter, so that those behind it go on
    Park {
        #[command(flatten)]
        subscription: Named,
        /// The event's id
        id: String,
    },
}

#[derive(Debug, clap::Args)]
struct Named {
    /// The subscription
    #[arg(value_parser = name)]
    name: String,
}

fn seek_to(text: &str) -> Result<String, String> {
    match (text.to_ascii_lowercase(), selection_args::time_text(text)) {
        (end, _) if end == "earliest" || end == "latest" => Ok(end),
        (_, Ok(time)) => Ok(time),
        (_, Err(error)) => Err(format!("{error}; or `earliest` or `latest`; give an event's id with --id")),
    }
}

pub async fn cmd_subscriptions(args: SubscriptionsArgs) -> CommandResult {
    let client = args.connection.client()?;
    match args.action {
        Action::Status(args) => cmd_status(client, args).await,
        Action::Timeline(args) => cmd_timeline(client, args).await,
        Action::Set { subscription: Named { name }, settings } => {
            set(&client, &subscription_path(&name), &format!("the subscription {name}"), &settings).await
        }
        Action::Delete(Named { name }) => {
            client.delete(&subscription_path(&name)).await?;
            print(&format!("Deleted the subscription {name}."))
        }
        Action::Pause(Named { name }) => act(&client, &name, "pause", json!({}), "").await,
        Action::Resume(Named { name }) => act(&client, &name, "resume", json!({}), "").await,
        Action::Test { subscription: Named { name }, format } => cmd_test(&client, &name, format).await,
        Action::RotateSecret { subscription: Named { name }, overlap, format } => {
            cmd_rotate_secret(&client, &name, &overlap, format).await
        }
        Action::Seek { subscription: Named { name }, to, id } => {
            #[derive(Deserialize)]
            struct Sought {
                skipped: u64,
            }
            let position = to.clone().or(id.clone()).unwrap_or_default();
            let body = to.map_or_else(|| json!({"id": id}), |to| json!({"to": to}));
            let reply = client.call(Method::POST, &format!("{}/seek", subscription_path(&name)), &body).await?;
            let skipped = counted(reply.json::<Sought>()?.skipped, "event");
            print_state(&name, &reply, &format!("Moved to {position}, skipping {skipped}. "))
        }
        Action::Replay(args) => cmd_replay(&client, args).await,
        Action::StopRepair { subscription: Named { name }, id, format } => cmd_stop(&client, &name, &id, format).await,
        Action::Park { subscription: Named { name }, id } => {
            act(&client, &name, "park", json!({"id": id}), &format!("{id} is now a dead letter. ")).await
        }
    }
}

async fn act(client: &Client, name: &str, action: &str, body: serde_json::Value, done: &str) -> CommandResult {
    let path = format!("{}/{action}", subscription_path(name));
    print_state(name, &client.call(Method::POST, &path, &body).await?, done)
}

fn print_state(name: &str, reply: &Reply, done: &str) -> CommandResult {
    let status: SubscriptionStatus = reply.json()?;
    let backlog = counted(status.ledger.backlog(), "event");
    print(&harmless(&format!("{done}{name} is {}, with {backlog} in its backlog.", word(status.state))))
}
