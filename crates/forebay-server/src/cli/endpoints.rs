//! `forebay subscriptions test` and `rotate-secret`.

use forebay::{Attempt, AttemptOutcome, Timestamp};
use http::Method;
use serde::Deserialize;
use serde_json::json;

use super::output::{Format, remark};
use super::setting_args::wrong_value_is_usage;
use super::text::{harmless, span, time};
use super::{CommandError, CommandResult};
use crate::client::{Client, subscription_path};

pub async fn cmd_test(client: &Client, name: &str, format: Format) -> CommandResult {
    let reply = client.call(Method::POST, &format!("{}/test", subscription_path(name)), &json!({})).await?;
    let printed = format.print(&reply, |attempt: Attempt| {
        let took = span(attempt.seconds);
        harmless(&match attempt.full_error() {
            Some(error) => format!("The test delivery failed after {took}: {error}"),
            None => format!("The target took the test delivery in {took}: HTTP {}", attempt.status.unwrap_or_default()),
        })
    });
    if reply.json::<Attempt>()?.outcome == AttemptOutcome::Acked { printed } else { Err(CommandError::silent()) }
}

pub async fn cmd_rotate_secret(client: &Client, name: &str, overlap: &str, format: Format) -> CommandResult {
    #[derive(Deserialize)]
    struct Rotated {
        signing_secret: String,
        overlap_ends_at: Timestamp,
    }
    let path = format!("{}/rotate-secret", subscription_path(name));
    let reply = client.call(Method::POST, &path, &json!({"overlap": overlap})).await.map_err(wrong_value_is_usage)?;
    format.print(&reply, |rotated: Rotated| {
        let until = time(rotated.overlap_ends_at);
        remark(&format!("{name} has a new secret, shown only now. Any earlier one signs too until {until}."));
        rotated.signing_secret
    })
}
