//! `forebay doctor`.

use std::collections::{BTreeMap, BTreeSet};

use forebay::{Finding, Severity};

use super::connection::ConnectionArgs;
use super::history_args::with_query;
use super::output::{Format, paragraphs};
use super::text::{count, counted, harmless, span, time, word};
use super::{CommandError, CommandResult, selection_args};
use crate::http::{Findings, LeftOut, ListedFinding};

/// Of the subjects that share a symptom, so many are named.
const NAMES_MAX: usize = 5;
/// Of the causes that share a code, so many are told in full.
const IN_FULL_MAX: usize = 10;
/// The server counts the rest, and need not send them.
const FETCHED_PER_CODE: usize = 1000;

type Group<'a> = (&'a ListedFinding, &'a [ListedFinding]);

#[derive(Debug, clap::Args)]
pub struct DoctorArgs {
    /// Also tell of what has cleared since this time, such as 2026-01-31T09:00:00Z, or since this long ago, such as 12h
    #[arg(long, value_name = "TIME", value_parser = selection_args::time_text)]
    since: Option<String>,
    /// Print every finding in full: also symptoms, repeats, and those of subscriptions that are not monitored
    #[arg(long, conflicts_with = "json")]
    all: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub async fn cmd_doctor(args: DoctorArgs) -> CommandResult {
    let per_code = (!args.all && !args.format.json).then(|| FETCHED_PER_CODE.to_string());
    let path = with_query("/v1/findings", [("since", args.since.clone()), ("per_code", per_code)]);
    let reply = args.connection.client()?.get(&path).await?;
    let printed = args.format.print(&reply, |answer| report(&answer, args.since.is_some(), args.all));
    // The verdict comes first: a closed pipe must not turn it into success.
    let is_trouble = |ListedFinding { finding, until }: &ListedFinding| {
        until.is_none() && finding.monitored && finding.severity >= Severity::Warning
    };
    if reply.json::<Findings>()?.findings.iter().any(is_trouble) {
        return Err(CommandError::silent());
    }
    printed
}

fn report(answer: &Findings, looks_back: bool, in_full: bool) -> String {
    let (raised, cleared) = answer.findings.split_at(answer.findings.partition_point(|it| it.until.is_none()));
    let (mut parts, unmonitored) = told(raised, &answer.left_out, in_full);
    if !answer.unreachable.is_empty() {
        let names = listed(answer.unreachable.iter().map(String::as_str));
        parts.push(harmless(&format!("Nothing is known of {names}: the server that owns them did not answer.")));
    } else if raised.is_empty() {
        parts.push(if looks_back { "Nothing is wrong now." } else { "Nothing is wrong." }.into());
    } else if parts.is_empty() {
        parts.push("Nothing is wrong with what is monitored.".into());
    }
    parts.extend(unmonitored);
    if looks_back {
        parts.push(
            if cleared.is_empty() { "Nothing has cleared in that time." } else { "Cleared, the latest first:" }.into(),
        );
        let (monitored, unmonitored) = told(cleared, &[], in_full);
        parts.extend(monitored.into_iter().chain(unmonitored));
    }
    parts.extend(answer.truncated_before.map(|at| format!("Those that cleared before {} are left out.", time(at))));
    paragraphs(parts)
}

/// The paragraphs of what is monitored, and of what is not.
fn told(findings: &[ListedFinding], left_out: &[LeftOut], in_full: bool) -> (Vec<String>, Vec<String>) {
    let is_monitored = |(cause, symptoms): &Group| symptoms.iter().chain([*cause]).any(|it| it.finding.monitored);
    let (own, others): (Vec<_>, Vec<_>) = groups(findings).partition(is_monitored);
    let tell = |groups: Vec<Group>, monitored: bool, most: usize, heading: &str| {
        let mut counts = BTreeMap::new();
        let (whole, rest): (Vec<_>, Vec<_>) = groups.into_iter().partition(|(cause, _)| {
            in_full || *counts.entry(cause.finding.code.clone()).and_modify(|seen| *seen += 1).or_insert(0) < most
        });
        let rest: Vec<_> = rest.into_iter().flat_map(|(cause, symptoms)| [cause].into_iter().chain(symptoms)).collect();
        let lines = summed(&rest, left_out.iter().filter(|it| it.monitored == monitored));
        let mut parts: Vec<_> = whole.into_iter().map(|group| paragraph(group, in_full)).collect();
        parts.extend(
            (!lines.is_empty()).then(|| format!("{heading} (--all tells each in full):\n{}", lines.join("\n"))),
        );
        parts
    };
    (
        tell(own, true, IN_FULL_MAX, "More of the same"),
        tell(others, false, 0, "On subscriptions that are not monitored"),
    )
}

/// A line for each code, the worst first.
fn summed<'a>(findings: &[&'a ListedFinding], left_out: impl Iterator<Item = &'a LeftOut>) -> Vec<String> {
    let mut kinds = BTreeMap::<_, (u64, Vec<&str>)>::new();
    for ListedFinding { finding, .. } in findings.iter().copied() {
        let (total, names) = kinds.entry((finding.severity, &finding.code)).or_default();
        *total += 1;
        names.extend((names.len() < NAMES_MAX).then_some(finding.subject.as_str()));
    }
    for kind in left_out {
        kinds.entry((kind.severity, &kind.code)).or_default().0 += kind.causes + kind.symptoms;
    }
    let lines = kinds.into_iter().rev().map(|((severity, code), (total, names))| {
        let such_as = if names.is_empty() { String::new() } else { format!(", such as {}", names.join(", ")) };
        harmless(&format!("  {} {code} on {}{such_as}", word(severity), counted(total, "subject")))
    });
    lines.collect()
}

/// The server lists each cause's symptoms right after it.
fn groups(mut findings: &[ListedFinding]) -> impl Iterator<Item = Group<'_>> {
    std::iter::from_fn(move || {
        let (cause, rest) = findings.split_first()?;
        let Finding { code, subject, .. } = &cause.finding;
        let follows = |it: &&ListedFinding| {
            it.finding.caused_by.as_ref().is_some_and(|by| by.code == *code && by.subject == *subject)
        };
        let symptoms;
        (symptoms, findings) = rest.split_at(rest.iter().take_while(follows).count());
        Some((cause, symptoms))
    })
}

fn paragraph((cause, symptoms): Group, in_full: bool) -> String {
    let worst = symptoms.iter().map(|it| it.finding.severity).fold(cause.finding.severity, Severity::max);
    let mut lines = in_sentences(cause, worst);
    let subjects: BTreeSet<_> = symptoms.iter().chain([cause]).map(|it| &it.finding.subject).collect();
    match subjects.len() {
        _ if symptoms.is_empty() => {}
        1 => lines.push("  It explains:".into()),
        several => lines.push(format!("  It explains, on {}:", counted(several as u64, "subject"))),
    }
    let below = match in_full {
        true => symptoms.iter().flat_map(|symptom| in_sentences(symptom, symptom.finding.severity)).collect(),
        false => folded(symptoms),
    };
    lines.extend(below.into_iter().map(|line| format!("    {line}")));
    lines.iter().map(|line| harmless(line)).collect::<Vec<_>>().join("\n")
}

fn in_sentences(ListedFinding { finding, until }: &ListedFinding, severity: Severity) -> Vec<String> {
    let Finding { code, subject, what, why, fix, since, .. } = finding;
    let when = match until {
        Some(until) => {
            format!("from {} until {} ({})", time(*since), time(*until), span(until.since(*since).as_secs_f64()))
        }
        None => format!("since {}", time(*since)),
    };
    let whose = if finding.monitored { "" } else { " (not monitored)" };
    let heading = format!("{} {subject}: {code}, {when}{whose}", word(severity).to_uppercase());
    let mut lines = vec![heading, format!("  What: {what}"), format!("  Why:  {why}"), format!("  Fix:  {fix}")];
    lines.extend(finding.command.as_ref().map(|command| format!("  Run:  {command}")));
    lines
}

/// A line for each code, with the words of its first finding.
fn folded(symptoms: &[ListedFinding]) -> Vec<String> {
    let findings = || symptoms.iter().map(|listed| &listed.finding);
    let mut seen = BTreeSet::new();
    let line = |first: &Finding| {
        let subjects: Vec<_> = findings().filter(|it| it.code == first.code).map(|it| it.subject.as_str()).collect();
        let whose = if subjects.len() > 1 { format!(". On {}", first.subject) } else { String::new() };
        format!("{} {} on {}{whose}: {}", word(first.severity), first.code, listed(subjects.into_iter()), first.what)
    };
    findings().filter(|finding| seen.insert(finding.code.clone())).map(line).collect()
}

fn listed<'a>(names: impl ExactSizeIterator<Item = &'a str>) -> String {
    let more = names.len().saturating_sub(NAMES_MAX);
    let shown = names.take(NAMES_MAX).collect::<Vec<_>>().join(", ");
    if more > 0 { format!("{shown} and {} more", count(more as u64)) } else { shown }
}
