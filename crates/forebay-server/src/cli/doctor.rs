//! `forebay doctor`.

use forebay::{Finding, Severity};
use serde::Deserialize;

use super::connection::ConnectionArgs;
use super::output::{Format, paragraphs};
use super::text::{harmless, time, word};
use super::{CommandError, CommandResult};

#[derive(Debug, clap::Args)]
pub struct DoctorArgs {
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: ConnectionArgs,
}

#[derive(Deserialize)]
struct Findings {
    findings: Vec<Finding>,
}

pub async fn cmd_doctor(args: DoctorArgs) -> CommandResult {
    let reply = args.connection.client()?.get("/v1/findings").await?;
    let printed = args.format.print(&reply, |Findings { findings }| {
        if findings.is_empty() { "Nothing is wrong.".into() } else { paragraphs(findings.iter().map(paragraph)) }
    });
    // The verdict comes first: a closed pipe must not turn it into success.
    if reply.json::<Findings>()?.findings.iter().any(|finding| finding.severity >= Severity::Warning) {
        return Err(CommandError::silent());
    }
    printed
}

fn paragraph(finding: &Finding) -> String {
    let Finding { code, subject, what, why, fix, .. } = finding;
    let heading = format!("{} {subject}: {code}, since {}", word(finding.severity).to_uppercase(), time(finding.since));
    let lines = [heading, format!("  What: {what}"), format!("  Why:  {why}"), format!("  Fix:  {fix}")];
    lines.map(|line| harmless(&line)).join("\n")
}
