//! Findings whose subject is a back end, or the server.

use bytesize::ByteSize;

use super::Verdict::Clear;
use super::{FindingKind, FindingState, Verdict, kind};
use crate::diagnosis::advice::Fault;
use crate::diagnosis::bottleneck;
use crate::diagnosis::explanation::Explanation;
use crate::diagnosis::status::Severity::{Critical, Warning};
use crate::diagnosis::survey::{BackendView, DiskView, Survey};
use crate::diagnosis::words::counted;
use crate::settings::EMBEDDED;

/// The subject of what concerns the whole server.
pub const SERVER: &str = "server";

type BackendRule = fn(&BackendView, &Survey, FindingState) -> Verdict;
type ServerRule = fn(&Survey, FindingState) -> Verdict;

pub const BACKEND_RULES: &[(FindingKind, BackendRule)] = &[
    (kind("backend-down", Critical, 1), backend_down),
    (kind("broker-unsafe", Warning, 1), broker_unsafe),
    (kind("broker-limit", Warning, 1), broker_limit),
    (kind("definition-not-shared", Warning, 1), super::sharing::definition_not_shared),
];
pub const SERVER_RULES: &[(FindingKind, ServerRule)] = &[(kind("draining", Warning, 0), draining)];
pub const DISK_LOW: FindingKind = kind("disk-low", Critical, 1);

fn backend_down(backend: &BackendView, survey: &Survey, finding: FindingState) -> Verdict {
    let Some(error) = &backend.error else { return Clear };
    finding.raise(|| {
        let topics = survey.topics.iter().filter(|topic| topic.resolved.settings.backend == backend.name).count();
        let fix = match backend.name.as_str() {
            EMBEDDED => "Check the disk and the permissions of data_dir.".into(),
            name => {
                format!("Check the broker, and the url and log-in in [backends.{name}]; Forebay reconnects by itself.")
            }
        };
        let what =
            format!("It cannot be used, which stops publishing and delivery on {}.", counted(topics as u64, "topic"));
        let explanation = Explanation::new(format!("{}.", error.trim_end_matches('.')), fix);
        match backend.name.as_str() {
            EMBEDDED => (what, explanation.mending(Fault::Disk).suspecting("disk-low", EMBEDDED)),
            _ => (what, explanation.mending(Fault::Broker)),
        }
    })
}

fn broker_unsafe(backend: &BackendView, _: &Survey, finding: FindingState) -> Verdict {
    let Some(hazard) = &backend.hazard else { return Clear };
    finding.raise(|| {
        let explanation = Explanation::new(&hazard.why, &hazard.fix).mending(Fault::BrokerSettings);
        ("It is set up so that it can drop events that it has accepted.".into(), explanation)
    })
}

fn broker_limit(backend: &BackendView, _: &Survey, finding: FindingState) -> Verdict {
    let Some(limit) = &backend.limit_reached else { return Clear };
    finding.raise(|| {
        let explanation = Explanation::new(&limit.why, &limit.fix).mending(Fault::BrokerSettings);
        ("A limit on what can be held there keeps events from their consumers.".into(), explanation)
    })
}

fn draining(survey: &Survey, finding: FindingState) -> Verdict {
    if !survey.draining {
        return Clear;
    }
    finding.raise(|| ("It delivers nothing, though it still takes publishes.".into(), bottleneck::drained()))
}

/// Low is under a tenth of the disk, and under 1 GiB.
pub fn disk_low(survey: &Survey, finding: FindingState) -> Verdict {
    let Some(disk) = survey.disk else { return Clear };
    let low = (disk.total_bytes / 10).min(1 << 30);
    if !disk.full && disk.free_bytes >= low + if finding.is_raised() { low / 4 } else { 0 } {
        return Clear;
    }
    finding.raise(|| {
        let [free, total] = [disk.free_bytes, disk.total_bytes].map(ByteSize);
        let outcome = if disk.full { "publishes are being refused" } else { "publishes are refused once it is full" };
        let explanation = what_fills(survey, disk, low).mending(Fault::Disk);
        (format!("The disk under data_dir has {free} free of {total}; {outcome}."), explanation)
    })
}

fn what_fills(survey: &Survey, disk: DiskView, low: u64) -> Explanation {
    let used = ByteSize(disk.used_bytes);
    if disk.used_bytes < low {
        let why = format!("The store takes only {used} of it, so other files fill it.");
        return Explanation::new(why, "Free some space by removing other programs' files, or grow the disk.");
    }
    let embedded = survey.topics.iter().filter(|topic| topic.resolved.settings.backend == EMBEDDED);
    let largest = embedded.filter_map(|topic| Some((topic.state.as_ref()?.bytes, &*topic.name))).max();
    let Some((bytes, topic)) = largest.filter(|(bytes, _)| *bytes >= disk.used_bytes / 10) else {
        let fix = "Free some space: purge dead letters, or set max_bytes on the largest topics.";
        return Explanation::new(format!("The store takes {used} of it."), fix);
    };
    let why = format!("The store takes {used} of it, and the topic {topic} holds {}", ByteSize(bytes));
    let backlog = survey.subscriptions.iter().filter_map(|view| {
        Some((view.stats.feeds.iter().find(|feed| feed.topic == topic)?.backlog_bytes, &*view.name))
    });
    match backlog.max().filter(|(waiting, _)| *waiting >= bytes / 2) {
        Some((waiting, name)) => Explanation::new(
            format!("{why}, of which {} wait for the subscription {name}.", ByteSize(waiting)),
            format!("Free some space, and get {name} to catch up; a shorter retention would lose its events."),
        ),
        None => Explanation::new(
            format!("{why}."),
            format!("Free some space, or lower retention or set max_bytes on {topic}."),
        ),
    }
}
