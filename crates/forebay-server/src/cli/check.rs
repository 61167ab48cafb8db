//! `forebay check`.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use forebay::{Config, SettingError, Table};
use forebay_core::settings::conflicts::{Named, history_cap};
use forebay_core::settings::key::Key;
use forebay_core::settings::{
    Origin, OutageTolerance, Resolved, SOURCE_KEYS, SubscriptionSettings, TopicSettings, keys,
};
use serde_json::{Value, json};

use super::server::load_tls;
use super::text::{count, counted};
use super::{CommandError, CommandResult};
use crate::config::{ConfigFiles, Loaded, SCOPE_KEYS, SERVER_KEYS, StoreArg, TOKEN_KEYS};
use crate::http::Policy;

#[derive(Debug, clap::Args)]
pub struct CheckArgs {
    #[command(flatten)]
    files: ConfigFiles,
    #[command(flatten)]
    store: StoreArg,
    /// Print JSON, for programs
    #[arg(long)]
    json: bool,
}

pub async fn cmd_check(args: CheckArgs) -> CommandResult {
    let loaded = args.files.load(&args.store)?;
    loaded.check_exposure()?;
    Policy::new(&loaded).and(load_tls(&loaded.server)).map_err(CommandError::usage)?;
    let resolution = Resolution::of(&loaded.engine).map_err(CommandError::usage)?;
    let mut out = io::BufWriter::new(io::stdout().lock());
    if args.json {
        writeln!(out, "{:#}", resolution.to_json(&loaded))?;
    } else {
        resolution.write(&loaded, &mut out)?;
    }
    out.flush()?;
    loaded.warnings.iter().try_for_each(|warning| writeln!(io::stderr(), "warning: {warning}"))?;
    Ok(())
}

/// Every subscription, and every topic that is declared or that a subscription or a source names.
struct Resolution {
    topics: BTreeMap<String, Resolved<TopicSettings>>,
    subscriptions: BTreeMap<String, Resolved<SubscriptionSettings>>,
}

impl Resolution {
    fn of(config: &Config) -> Result<Self, SettingError> {
        let mut names: BTreeSet<String> = config.topics.keys().cloned().collect();
        let mut subscriptions = BTreeMap::new();
        for (name, own) in &config.subscriptions {
            let resolved = config.resolve_subscription(name, own)?;
            names.extend(resolved.settings.topics.iter().chain(&resolved.settings.retry.dead_letter_topic).cloned());
            subscriptions.insert(name.clone(), resolved);
        }
        names.extend(config.sources.values().map(|source| source.topic.clone()));
        let topics = names.into_iter().map(|name| config.resolve_declared_topic(&name).map(|topic| (name, topic)));
        Ok(Self { topics: topics.collect::<Result<_, _>>()?, subscriptions })
    }

    fn outage(&self, subscription: &Resolved<SubscriptionSettings>) -> OutageTolerance {
        let topics = subscription.settings.topics.iter().filter_map(|name| self.topics.get_key_value(name));
        let topics: Vec<_> = topics.map(|(name, topic)| (name.as_str(), topic)).collect();
        OutageTolerance::of(&subscription.settings, &topics)
    }

    fn subscribers(&self) -> BTreeMap<&str, Vec<Named<'_, SubscriptionSettings>>> {
        let mut subscribers: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for (name, subscription) in &self.subscriptions {
            for topic in &subscription.settings.topics {
                subscribers.entry(topic.as_str()).or_default().push((name.as_str(), subscription));
            }
        }
        subscribers
    }

    fn to_json(&self, loaded: &Loaded) -> Value {
        json!({
            "server": loaded.server_shown,
            "backends": each(&loaded.engine.backends, |backend| backend.shown()),
            "tokens": each(&loaded.tokens, |token| token.shown()),
            "sources": each(&loaded.engine.sources, |source| source.shown()),
            "topics": each(&self.topics, |topic| topic.shown.clone()),
            "subscriptions": each(&self.subscriptions, |subscription| subscription.shown.clone()),
            "origins": {
                "topics": each(&self.topics, |topic| each(&topic.origins, Origin::to_string)),
                "subscriptions": each(&self.subscriptions, |resolved| each(&resolved.origins, Origin::to_string)),
            },
            "outages": each(&self.subscriptions, |subscription| json!(self.outage(subscription))),
            "warnings": loaded.warnings,
            "notes": loaded.notes,
        })
    }

    fn write(&self, loaded: &Loaded, out: &mut impl Write) -> io::Result<()> {
        let server_keys = names(SERVER_KEYS).chain(names(keys::ENGINE));
        write_table(out, "server", plain_rows(loaded, &["server"], server_keys, &loaded.server_shown))?;
        for (name, backend) in &loaded.engine.backends {
            let shown = backend.shown();
            let rows = plain_rows(loaded, &["backends", name], shown.keys().map(String::as_str), &shown);
            write_table(out, &format!("back end {name}"), rows)?;
        }
        for (name, token) in &loaded.tokens {
            let rows =
                plain_rows(loaded, &["tokens", name], names(TOKEN_KEYS).chain(names(SCOPE_KEYS)), &token.shown());
            write_table(out, &format!("token {name}"), rows)?;
        }
        for (name, source) in &loaded.engine.sources {
            let shown = source.shown();
            let keys = names(SOURCE_KEYS).filter(|key| shown.contains_key(*key));
            write_table(out, &format!("source {name}"), plain_rows(loaded, &["sources", name], keys, &shown))?;
        }
        let mut subscribers = self.subscribers();
        for (name, topic) in &self.topics {
            let mut rows = resolved_rows(loaded, "topic", name, keys::TOPIC, topic);
            let subscribers = subscribers.remove(name.as_str()).unwrap_or_default();
            let kind = loaded.engine.backend_kind(&topic.settings.backend);
            if let Some((most, (subscriber, _))) = kind.and_then(|kind| history_cap(topic, kind, &subscribers))
                && let Some([.., source]) = rows.iter_mut().find(|[key, ..]| key == "max_events")
            {
                source.push_str(&format!(" (but the history of {subscriber} caps it at {})", count(most)));
            }
            write_table(out, &format!("topic {name}"), rows)?;
        }
        for (name, subscription) in &self.subscriptions {
            let mut rows = resolved_rows(loaded, "subscription", name, keys::SUBSCRIPTION, subscription);
            let differences = loaded.protean.as_ref().map(|domain| domain.differences(name, &subscription.shown));
            for [key, _, source] in &mut rows {
                if let Some(theirs) = differences.as_ref().and_then(|differences| differences.get(key)) {
                    source.push_str(&format!(" (Protean would use {})", plain(theirs)));
                }
            }
            write_table(out, &format!("subscription {name}"), rows)?;
        }
        if !self.subscriptions.is_empty() {
            writeln!(out, "if a consumer is down")?;
            for (name, subscription) in &self.subscriptions {
                writeln!(out, "  {name:<20} {}", self.outage(subscription).text)?;
            }
            writeln!(out)?;
        }
        loaded.notes.iter().try_for_each(|note| writeln!(out, "note: {note}"))?;
        writeln!(out, "{}", self.verdict(loaded))
    }

    fn verdict(&self, loaded: &Loaded) -> String {
        if loaded.files.is_empty() {
            return "There is no forebay.toml here, so these are the defaults.".into();
        }
        let files: Vec<_> = loaded.files.iter().map(|file| file.display().to_string()).collect();
        let counts = [
            (self.topics.len(), "topic"),
            (self.subscriptions.len(), "subscription"),
            (loaded.warnings.len(), "warning"),
        ];
        let counts = counts.map(|(number, noun)| counted(number as u64, noun));
        format!("{}: valid, with {}.", files.join(" and "), counts.join(", "))
    }
}

fn each<T, V: Into<Value>>(items: &BTreeMap<String, T>, show: impl Fn(&T) -> V) -> Table {
    items.iter().map(|(name, item)| (name.clone(), show(item).into())).collect()
}

fn names<S>(keys: &[Key<S>]) -> impl Iterator<Item = &str> {
    keys.iter().map(|key| key.name)
}

/// A key, its value, and where the value came from.
type Row = [String; 3];

fn row(key: &str, shown: &Table, source: String) -> Row {
    let value = match shown.get(key) {
        Some(Value::Object(_)) if key == "schema" => "a JSON Schema".into(),
        value => plain(value.unwrap_or(&Value::Null)),
    };
    [key.into(), value, source]
}

fn plain(value: &Value) -> String {
    if value.is_null() { "none".into() } else { value.to_string() }
}

/// The rows of a table that has no profile and no shared defaults.
fn plain_rows<'a>(loaded: &Loaded, path: &[&str], keys: impl Iterator<Item = &'a str>, shown: &Table) -> Vec<Row> {
    let source = |key: &str| {
        // A back end's dotted option may have been written as nested keys.
        let nested = || loaded.locations.get(&[path, &key.split('.').collect::<Vec<_>>()].concat());
        let location = loaded.locations.get(&[path, &[key]].concat()).or_else(nested);
        location
            .and_then(|location| location.file_and_line())
            .map_or(Origin::BuiltIn.to_string(), |at| format!("own, {at}"))
    };
    keys.map(|key| row(key, shown, source(key))).collect()
}

fn resolved_rows<S>(loaded: &Loaded, noun: &str, name: &str, keys: &[Key<S>], resolved: &Resolved<S>) -> Vec<Row> {
    let source = |key: &str| {
        let origin = resolved.origins.get(key).unwrap_or(&Origin::BuiltIn);
        let location = match origin {
            Origin::Own => loaded.locations.get(&[&format!("{noun}s"), name, key]),
            Origin::Preset => loaded.locations.get(&["presets", name, key]),
            Origin::Profile(profile) => loaded.locations.get(&["profiles", profile, key]),
            Origin::Defaults => loaded.locations.get(&["defaults", noun, key]),
            _ => None,
        };
        location
            .and_then(|location| location.file_and_line())
            .map_or(origin.to_string(), |at| format!("{origin}, {at}"))
    };
    names(keys).map(|key| row(key, &resolved.shown, source(key))).collect()
}

fn write_table(out: &mut impl Write, title: &str, rows: Vec<Row>) -> io::Result<()> {
    writeln!(out, "{title}")?;
    for [key, value, source] in rows {
        writeln!(out, "  {key:<20} {value:<28} {source}")?;
    }
    writeln!(out)
}
