//! What an operator can say to the lab.

use forebay_core::diagnosis::words::quoted;
use forebay_core::settings::Table;
use forebay_core::settings::key::unknown;
use serde_json::Value;

use crate::LabError;
use crate::scenario::Section;

/// Each command's form, and what it does.
pub const COMMANDS: [(&str, &str); 15] = [
    ("set consumers|partitions|rate|retention|handler time to X", "or any other setting: set max_attempts to 3"),
    ("double the consumers|partitions|rate|retention|handler time", "likewise halve and triple"),
    ("add 2 consumers", "likewise remove, and partitions"),
    ("order by key|partition|none", "which events go one at a time"),
    ("turn adaptive on|off", "lower concurrency while the target struggles"),
    ("add a poison event", "one that always fails; \"at 2m\" says when"),
    ("take the consumers down for 20s", "an outage"),
    ("add a burst of 10000 events", "all at once"),
    ("add a hot key", "one key gets a third of the events"),
    ("remove the poison event|outage|burst|hot key", "take it out again"),
    ("resume, pause, bring the consumers back", "for the whole run"),
    ("what broke?", "the findings of the run"),
    ("fix it", "apply the findings' advice"),
    ("show", "the scenario's settings"),
    ("undo, reset, help", "go back one change, or to the start; this list"),
];

const COMMAND_BYTES_MAX: usize = 1000;
const FILLERS: [&str; 10] = ["the", "a", "an", "please", "number", "of", "more", "all", "my", "our"];

/// Other names for settings.
const ALIASES: [(&str, &str); 16] = [
    ("consumer", "consumers"),
    ("consumer_count", "consumers"),
    ("workers", "consumers"),
    ("partition", "partitions"),
    ("partition_count", "partitions"),
    ("traffic", "rate"),
    ("load", "rate"),
    ("publish_rate", "rate"),
    ("producer_rate", "rate"),
    ("event_rate", "rate"),
    ("handler", "handler_time"),
    ("processing_time", "handler_time"),
    ("latency", "handler_time"),
    ("retention_time", "retention"),
    ("order", "order_by"),
    ("ordering", "order_by"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Setting {
    /// `concurrency`, or `pullers` in a scenario that pulls.
    Consumers,
    Key(Section, &'static str),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Command {
    Set(Setting, Value),
    Scale(Setting, f64),
    Add(Setting, f64),
    AddIncident(Table),
    RemoveIncidents(&'static str),
    WhatBroke,
    FixIt,
    Show,
    Undo,
    Reset,
    Help,
}

pub(crate) fn help() -> String {
    let width = COMMANDS.iter().map(|(form, _)| form.len()).max().unwrap_or_default();
    COMMANDS.map(|(form, meaning)| format!("  {form:width$}  {meaning}")).join("\n")
}

pub(crate) fn parse(text: &str) -> Result<Command, LabError> {
    let refuse = |fault: String| LabError(format!("{fault}\nThe lab understands:\n{}", help()));
    if text.len() > COMMAND_BYTES_MAX {
        return Err(refuse(format!("a command is at most {COMMAND_BYTES_MAX} bytes")));
    }
    let lowered =
        text.trim().trim_end_matches(['?', '.', '!']).to_lowercase().replace(['\'', '’'], "").replacen('=', " to ", 1);
    let words: Vec<&str> = lowered.split_whitespace().filter(|word| !FILLERS.contains(word)).collect();
    let command = plain(&words).or_else(|| incident(&words)).map(Ok).or_else(|| change(&words));
    command.unwrap_or_else(|| Err(format!("unknown command {}", quoted(text.trim())))).map_err(refuse)
}

fn plain(words: &[&str]) -> Option<Command> {
    const HOT_KEY: Setting = Setting::Key(Section::Producer, "hot_key_share");
    const PAUSED: Setting = Setting::Key(Section::Run, "paused");
    Some(match words {
        ["what", "broke" | "happened"] | ["whats", "wrong" | "broken"] | ["why" | "doctor" | "findings"] => {
            Command::WhatBroke
        }
        ["what", "is" | "went", "wrong" | "broken"] => Command::WhatBroke,
        ["fix"] | ["fix", "it" | "this" | "that" | "everything"] => Command::FixIt,
        ["show" | "settings" | "status" | "run"] | ["show", "settings" | "scenario"] => Command::Show,
        ["undo" | "back"] => Command::Undo,
        ["reset"] | ["start", "over" | "again"] => Command::Reset,
        ["help" | "commands"] => Command::Help,
        ["pause"] | ["pause", "it" | "subscription"] => Command::Set(PAUSED, true.into()),
        ["resume" | "unpause"] | ["resume", "it" | "subscription"] => Command::Set(PAUSED, false.into()),
        ["bring", "consumer" | "consumers" | "target", "back" | "up"] | ["bring", "back", "consumer" | "consumers"] => {
            Command::Set(Setting::Key(Section::Consumer, "down"), false.into())
        }
        ["add", "hot", "key"] => Command::Set(HOT_KEY, 0.33.into()),
        ["remove", "hot", "key"] => Command::Set(HOT_KEY, 0.into()),
        ["remove", "poison", ..] => Command::RemoveIncidents("poison"),
        ["remove", "outage" | "outages"] => Command::RemoveIncidents("outage"),
        ["remove", "burst" | "bursts"] => Command::RemoveIncidents("burst"),
        _ => return None,
    })
}

/// Takes `MARKER VALUE...` off the end of `words`.
fn split_at_word<'a>(words: &'a [&'a str], marker: &str) -> (&'a [&'a str], Option<&'a [&'a str]>) {
    words.iter().position(|word| *word == marker).map_or((words, None), |at| (&words[..at], Some(&words[at + 1..])))
}

fn incident(words: &[&str]) -> Option<Command> {
    let (words, at) = split_at_word(words, "at");
    let (kind, detail) = match words {
        ["add" | "inject" | "send", "poison"] => ("poison", None),
        ["add" | "inject" | "send", "poison", "event" | "message" | "pill"] => ("poison", None),
        ["take", "consumer" | "consumers" | "target", "down", "for", lasts @ ..]
        | ["take", "down", "consumer" | "consumers" | "target", "for", lasts @ ..]
        | ["stop" | "kill", "consumer" | "consumers" | "target", "for", lasts @ ..]
        | ["add", "outage", "for", lasts @ ..]
        | ["add", "outage", lasts @ ..]
        | ["add", lasts @ .., "outage"] => ("outage", Some(("lasts", lasts))),
        ["take", "consumer" | "consumers" | "target", "down"] => ("outage", None),
        ["add" | "send", "burst", events @ ..] => ("burst", Some(("events", events))),
        _ => return None,
    };
    let details = detail.filter(|(_, words)| !words.is_empty()).into_iter().chain(at.map(|at| ("at", at)));
    let details = details.map(|(key, words)| (key.to_owned(), value(words)));
    Some(Command::AddIncident([("kind".to_owned(), kind.into())].into_iter().chain(details).collect()))
}

fn change(words: &[&str]) -> Option<Result<Command, String>> {
    let set = |name: &[&str], to: Value| Some(setting(name).map(|setting| Command::Set(setting, to)));
    let scale = |name: &[&str], by: f64| Some(setting(name).map(|setting| Command::Scale(setting, by)));
    match words {
        ["double", name @ ..] => scale(name, 2.0),
        ["triple", name @ ..] => scale(name, 3.0),
        ["halve" | "half", name @ ..] => scale(name, 0.5),
        ["order", "by", "nothing"] => set(&["order_by"], "none".into()),
        ["order", "by", by] => {
            set(&["order_by"], by.strip_suffix('s').filter(|by| !by.contains('.')).unwrap_or(by).into())
        }
        ["turn" | "switch", state @ ("on" | "off"), name @ ..]
        | ["turn" | "switch", name @ .., state @ ("on" | "off")] => set(name, (*state == "on").into()),
        [verb @ ("enable" | "disable"), name @ ..] => set(name, (*verb == "enable").into()),
        [verb @ ("add" | "remove"), rest @ .., name @ ("consumer" | "consumers" | "partition" | "partitions")] => {
            let amount = if rest.is_empty() { 1.0 } else { value(rest).as_f64()? };
            Some(setting(&[name]).map(|setting| Command::Add(setting, if *verb == "add" { amount } else { -amount })))
        }
        ["use" | "try", amount, name @ ..] | [amount, name @ ..] if value(&[amount]).is_number() => {
            set(name, value(&[amount]))
        }
        ["set" | "change" | "raise" | "increase" | "lower" | "reduce" | "decrease" | "scale", rest @ ..] => {
            match (split_at_word(rest, "to"), rest.split_last()) {
                ((name, Some(to)), _) => set(split_at_word(name, "from").0, value(to)),
                (_, Some((to, name))) if !name.is_empty() && setting(rest).is_err() => set(name, value(&[to])),
                _ => Some(Err("say what to set, and to what: set consumers to 6".into())),
            }
        }
        _ => match split_at_word(words, "to") {
            (name, Some(to)) if setting(name).is_ok() => set(name, value(to)),
            _ => None,
        },
    }
}

fn setting(words: &[&str]) -> Result<Setting, String> {
    let name = words.join("_").replace('-', "_");
    let name = ALIASES.iter().find(|(alias, _)| *alias == name).map_or(name.as_str(), |(_, meant)| meant);
    let keys =
        || Section::ALL.into_iter().flat_map(|section| section.keys().into_iter().map(move |key| (section, key)));
    match keys().find(|(_, key)| *key == name) {
        _ if name == "consumers" => Ok(Setting::Consumers),
        Some((_, key @ ("topics" | "target" | "match" | "filter"))) => Err(format!("{key} cannot be set by a command")),
        Some((section, key)) => Ok(Setting::Key(section, key)),
        None => Err(unknown("setting", name, keys().map(|(_, key)| key).chain(["consumers"]))),
    }
}

/// A number as people write it (`4,000/s`, `2k`, `5%`, `six`), or else the text, for its setting to judge.
fn value(words: &[&str]) -> Value {
    const SPELT: [&str; 13] =
        ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"];
    const RATE_UNITS: [&str; 6] = [" events per second", " events second", " per second", " events/s", "/s", " events"];
    let text = words.join(" ");
    let text = text.trim_matches('"');
    let amount = RATE_UNITS.iter().find_map(|unit| text.strip_suffix(unit)).unwrap_or(text).trim();
    // Only a comma before three digits separates thousands.
    let grouped = amount.split(',').skip(1).all(|group| group.len() == 3);
    let amount = if grouped { amount.replace([',', '_'], "") } else { amount.to_owned() };
    let scaled = |suffix: &str, factor: f64| Some(amount.strip_suffix(suffix)?.parse::<f64>().ok()? * factor);
    let spelt = || SPELT.iter().position(|word| *word == amount).map(|number| number as f64);
    match (scaled("", 1.0).or_else(|| scaled("k", 1e3)).or_else(|| scaled("%", 0.01)).or_else(spelt), text) {
        (Some(amount), _) if amount.is_finite() => number(amount),
        (_, "on") => true.into(),
        (_, "off") => false.into(),
        _ => text.into(),
    }
}

pub(crate) fn number(amount: f64) -> Value {
    if amount.fract() == 0.0 && amount.abs() < 1e15 { (amount as i64).into() } else { amount.into() }
}
