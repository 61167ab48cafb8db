//! `forebay tokens`.

use forebay::{Table, Timestamp};
use http::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::CommandResult;
use super::connection::ConnectionArgs;
use super::output::{Format, remark};
use super::setting_args::{pair, wrong_value_is_usage};
use super::text::time;

#[derive(Debug, clap::Args)]
pub struct TokensArgs {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Debug, clap::Subcommand)]
enum Action {
    /// Print the secret of a new expiring token, which has no more rights than yours
    Issue(IssueArgs),
}

#[derive(Debug, clap::Args)]
struct IssueArgs {
    /// How long it lasts, such as 1h or 30d
    #[arg(long, value_name = "DURATION")]
    expires_in: String,
    /// Topics that it may publish to. Each of these flags may be repeated
    #[arg(long, value_name = "GLOB")]
    publish: Vec<String>,
    /// Subscriptions that it may pull, see, test and redrive
    #[arg(long, value_name = "GLOB")]
    consume: Vec<String>,
    /// Subscriptions that it may create, change, steer and delete
    #[arg(long, value_name = "GLOB")]
    manage: Vec<String>,
    /// Topics that those subscriptions may read
    #[arg(long, value_name = "GLOB")]
    subscribe: Vec<String>,
    /// Pin those subscriptions to the events with this attribute, such as customer=42
    #[arg(long = "match", value_name = "NAME=VALUE", value_parser = pair)]
    pin: Vec<(String, String)>,
    /// Let it see all status, and no bodies
    #[arg(long)]
    monitor: bool,
    /// Let it do everything
    #[arg(long)]
    admin: bool,
    /// Print a link that opens the console with it, in place of the secret
    #[arg(long, conflicts_with = "json")]
    link: bool,
    #[command(flatten)]
    format: Format,
}

#[derive(Deserialize)]
struct Issued {
    secret: String,
    name: String,
    expires_at: Timestamp,
    scopes: Table,
    console_path: String,
    warnings: Vec<String>,
}

pub async fn cmd_tokens(TokensArgs { action: Action::Issue(args), connection }: TokensArgs) -> CommandResult {
    let IssueArgs { expires_in, publish, consume, manage, subscribe, pin, monitor, admin, link, format } = args;
    let values = |name: &String| pin.iter().filter(|(of, _)| of == name).map(|(_, value)| value.as_str()).collect();
    let pin: Table = pin.iter().map(|(name, _)| (name.clone(), values(name))).collect();
    let request = json!({
        "expires_in": expires_in, "publish": publish, "consume": consume, "manage": manage, "subscribe": subscribe,
        "match": (!pin.is_empty()).then_some(pin), "monitor": monitor, "admin": admin,
    });
    let client = connection.client()?;
    let reply = client.call(Method::POST, "/v1/tokens", &request).await.map_err(wrong_value_is_usage)?;
    format.print(&reply, |issued: Issued| {
        issued.warnings.iter().for_each(|warning| remark(&format!("warning: {warning}")));
        remark(&format!("Issued {}, until {}: {}", issued.name, time(issued.expires_at), Value::from(issued.scopes)));
        if link { format!("{}{}", client.url(), issued.console_path) } else { issued.secret }
    })
}
