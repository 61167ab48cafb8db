//! `forebay sources`.

use forebay::SourceStatus;
use serde::Deserialize;

use super::CommandResult;
use super::connection::ConnectionArgs;
use super::output::{Format, table};
use super::text::{count, or_dash, time};

#[derive(Debug, clap::Args)]
pub struct SourcesArgs {
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Deserialize)]
struct SourceList {
    sources: Vec<SourceStatus>,
}

pub async fn cmd_sources(args: SourcesArgs) -> CommandResult {
    args.format.print(&args.connection.client()?.get("/v1/sources").await?, |list: SourceList| {
        if list.sources.is_empty() {
            return "The server's file has no [sources.NAME] table.".into();
        }
        let rows = list.sources.into_iter().map(|source| {
            let [stored, incomplete, duplicates, refused] =
                [source.stored, source.incomplete, source.duplicates, source.refused].map(count);
            let last = or_dash(source.last_stored_at.map(time));
            [format!("/in/{}", source.name), source.topic, stored, incomplete, duplicates, refused, last]
        });
        table(["PATH", "TOPIC", ">STORED", ">INCOMPLETE", ">DUPLICATES", ">REFUSED", "LAST STORED"], rows)
    })
}
