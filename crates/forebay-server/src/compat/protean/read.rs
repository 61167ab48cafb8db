//! Reading Protean's tables. What can never work is an error; a key that Protean would ignore is a warning.

use std::collections::BTreeMap;

use forebay_core::names::nearest;
use forebay_core::settings::key::unknown;
use forebay_core::settings::keys::SUBSCRIPTION;
use forebay_core::settings::kinds::{Flag, Kind, TEXT, Word};
use forebay_core::settings::parse_duration;
use serde_json::Value;

use super::Domain;
use super::file::Entry;
use super::tuning::{Choice, Setting, TRANSLATIONS, Tuning, WITHOUT_EQUIVALENT, seconds};
use crate::config::{Draft, Environment, escape, substitute};

const IS_STREAM: Word<bool> = Word(&[("stream", true), ("event_store", false)]);
const SERVER_KEYS: [&str; 10] = [
    "default_subscription_type",
    "default_subscription_profile",
    "subscription_profile",
    "messages_per_tick",
    "tick_interval",
    "drain_timeout",
    "stream_subscription",
    "profiles",
    "subscriptions",
    "priority_lanes",
];
/// Tables of `[server]`, and why each has no equivalent.
const SERVER_TABLES: [(&str, &str); 7] = [
    ("health", "the probes are on Forebay's own port, which --listen sets"),
    ("dlq", "dead letters stay until they are purged, and raise the finding dead-letters"),
    ("partitioning", "one server owns a whole subscription, and no stream is reaped"),
    ("event_store_subscription", "Forebay reads Redis, not the event store"),
    ("broker_subscription", "tune a subscriber as any other subscription"),
    ("outbox", "the outbox stays with protean server"),
    ("version_retry", "it belongs to the application"),
];
const CLIENT_KEYS: [&str; 5] =
    ["max_connections", "socket_timeout", "socket_connect_timeout", "retry_on_timeout", "is_async"];

pub(super) struct Reader<'a> {
    pub environment: Environment<'a>,
    /// Takes the errors and warnings.
    pub draft: &'a mut Draft,
}

impl Reader<'_> {
    pub fn domain(&mut self, root: &Entry) -> Domain {
        let mut domain = Domain::default();
        domain.server.location = root.location.clone();
        for entry in &root.entries {
            match entry.name.as_str() {
                "server" => self.server(entry, &mut domain),
                "enable_outbox" => domain.publishes |= entry.value == true,
                "brokers" => domain.brokers = self.brokers(entry),
                // Any other table is the application's, or an overlay.
                name if nearest(name, ["server", "brokers"]).is_some() => self.ignore(entry, ["server", "brokers"]),
                _ => {}
            }
        }
        domain
    }

    fn server(&mut self, server: &Entry, domain: &mut Domain) {
        domain.server.profile = self.choice(server, "default_subscription_profile");
        for entry in self.table(server) {
            match entry.name.as_str() {
                "default_subscription_profile" | "subscription_profile" => {}
                "default_subscription_type" => {
                    domain.publishes |= self.value(entry, |v| IS_STREAM.read(v)) == Some(true)
                }
                "drain_timeout" => domain.drain_timeout = self.setting(entry, |value| seconds(value, 0.0..=86_400.0)),
                "messages_per_tick" | "tick_interval" => drop(self.tune(entry, &mut domain.server)),
                "stream_subscription" => self.stream_subscription(entry, &mut domain.server),
                "profiles" => domain.profiles = self.tunings(entry, Self::profile, str::to_lowercase),
                "subscriptions" => domain.handlers = self.tunings(entry, Self::handler, str::to_owned),
                "priority_lanes" => self.priority_lanes(entry),
                name => match SERVER_TABLES.iter().find(|(known, _)| *known == name) {
                    Some((_, why)) => self.untranslated(entry, why),
                    None => self.ignore(entry, SERVER_KEYS.into_iter().chain(SERVER_TABLES.map(|(name, _)| name))),
                },
            }
        }
    }

    fn stream_subscription(&mut self, table: &Entry, server: &mut Tuning) {
        for entry in self.table(table) {
            if !self.tune(entry, server) {
                self.ignore(entry, tuning_keys());
            }
        }
    }

    fn priority_lanes(&mut self, table: &Entry) {
        if table.get("enabled").and_then(|enabled| self.value(enabled, |value| Flag.read(value))) == Some(true) {
            let suffix = table.get("backfill_suffix").and_then(|suffix| suffix.value.as_str()).unwrap_or("backfill");
            let message =
                format!("events of low priority go to the stream TOPIC:{suffix}; add it to the topics to read");
            self.draft.warnings.push(table.location.problem(message));
        }
        self.untranslated(table, "each topic flows on its own, without priority");
    }

    fn tunings(
        &mut self,
        tables: &Entry,
        read: fn(&mut Self, &Entry) -> Tuning,
        name: fn(&str) -> String,
    ) -> BTreeMap<String, Tuning> {
        self.table(tables).iter().map(|table| (name(&table.name), read(self, table))).collect()
    }

    fn profile(&mut self, table: &Entry) -> Tuning {
        let parent = table.get("inherits").and_then(|entry| self.named_profile(entry, true));
        let mut profile = Tuning { location: table.location.clone(), profile: parent, ..Tuning::default() };
        for entry in self.table(table) {
            if entry.name != "inherits" && !self.tune(entry, &mut profile) {
                let message = unknown("key", &entry.name, tuning_keys().chain(["inherits"]));
                self.draft.errors.push(entry.location.problem(message));
            }
        }
        profile
    }

    fn handler(&mut self, table: &Entry) -> Tuning {
        const PROFILE_KEYS: [&str; 2] = ["profile", "subscription_profile"];
        let mut handler =
            Tuning { location: table.location.clone(), profile: self.choice(table, "profile"), ..Tuning::default() };
        let our_keys = || SUBSCRIPTION.iter().map(|key| key.name);
        for entry in self.table(table) {
            if PROFILE_KEYS.contains(&entry.name.as_str()) || self.tune(entry, &mut handler) {
                continue;
            }
            // Protean ignores keys that it does not know, so the same table can hold Forebay's.
            if our_keys().any(|key| key == entry.name) {
                let setting =
                    Setting { value: entry.whole(), written: entry.whole(), location: entry.location.clone() };
                handler.settings.insert(entry.name.clone(), setting);
            } else {
                self.ignore(entry, tuning_keys().chain(PROFILE_KEYS).chain(our_keys()));
            }
        }
        handler
    }

    /// The profile that a table selects, by Protean's real key or else by the one in its guide.
    fn choice(&mut self, table: &Entry, real_key: &str) -> Option<Choice> {
        let real = table.get(real_key).and_then(|entry| self.named_profile(entry, true));
        let guides = table.get("subscription_profile").and_then(|entry| self.named_profile(entry, false));
        if let (Some(real), Some(guides)) = (&real, &guides)
            && real.name != guides.name
        {
            self.draft.warnings.push(guides.location.problem(format!("is ignored, since {real_key} names another")));
        }
        real.or(guides)
    }

    fn named_profile(&mut self, entry: &Entry, honoured_by_protean: bool) -> Option<Choice> {
        if entry.resolved(self.environment) == Ok("".into()) {
            return None;
        }
        let name = self.value(entry, |value| TEXT.read(value))?.to_lowercase();
        Some(Choice { name, location: entry.location.clone(), honoured_by_protean })
    }

    /// Returns whether `entry` is one of the keys that tune a handler.
    fn tune(&mut self, entry: &Entry, tuning: &mut Tuning) -> bool {
        if let Some(translation) = TRANSLATIONS.iter().find(|translation| translation.theirs == entry.name) {
            let setting = self.setting(entry, translation.convert);
            tuning.settings.extend(setting.map(|setting| (translation.ours.to_owned(), setting)));
        } else if let Some((_, why)) = WITHOUT_EQUIVALENT.iter().find(|(name, _)| *name == entry.name) {
            self.untranslated(entry, why);
        } else if entry.name != "subscription_type" {
            return false;
        } else if self.value(entry, |value| IS_STREAM.read(value)) == Some(false) {
            self.untranslated(entry, "Forebay reads Redis, not the event store");
        }
        true
    }

    /// The URL of each Redis broker.
    fn brokers(&mut self, tables: &Entry) -> BTreeMap<String, Setting> {
        self.table(tables).iter().filter_map(|table| Some((table.name.clone(), self.broker(table)?))).collect()
    }

    fn broker(&mut self, table: &Entry) -> Option<Setting> {
        let entries = self.table(table);
        let provider =
            table.get("provider").map_or(Some("inline".into()), |entry| self.value(entry, |v| TEXT.read(v)))?;
        if !provider.trim().eq_ignore_ascii_case("redis") {
            if nearest(&provider, ["redis"]).is_some() {
                let location = table.get("provider").map_or(&table.location, |entry| &entry.location);
                self.draft.errors.push(location.problem(unknown("provider", &provider, ["redis"])));
            }
            self.untranslated(table, "only the provider \"redis\" keeps streams that Forebay can read");
            return None;
        }
        let mut uri = None;
        for entry in entries {
            match entry.name.to_lowercase().as_str() {
                "provider" => {}
                "uri" => uri = Some(entry),
                name if CLIENT_KEYS.contains(&name) => self.untranslated(entry, "it tunes Protean's own client"),
                _ => self.ignore(entry, CLIENT_KEYS.into_iter().chain(["provider", "URI"])),
            }
        }
        if uri.is_none() {
            self.draft
                .errors
                .push(table.location.problem("a Redis broker needs a URI, such as \"redis://host:6379/0\""));
        }
        self.setting(uri?, |value| Ok(value.clone()))
    }

    fn setting(&mut self, entry: &Entry, convert: fn(&Value) -> Result<Value, String>) -> Option<Setting> {
        let value = self.value(entry, convert)?;
        let literal = value.as_str().map_or(value.clone(), |text| escape(text).into());
        let written = self.with_variable(entry, &value).map_or(literal, Value::from);
        Some(Setting { value, written, location: entry.location.clone() })
    }

    /// The entry's own text, if it has a variable and Forebay would read it as `value`.
    fn with_variable(&self, entry: &Entry, value: &Value) -> Option<String> {
        let text = entry.value.as_str().filter(|text| text.contains("${"))?;
        let read = substitute(text, self.environment).ok()?;
        let meant = value.as_str().map_or_else(|| value.to_string(), String::from);
        let is_seconds = parse_duration(&format!("{read}s")).is_ok_and(|span| parse_duration(&meant) == Ok(span));
        if read == meant { Some(text.into()) } else { is_seconds.then(|| format!("{text}s")) }
    }

    fn value<T>(&mut self, entry: &Entry, read: impl Fn(&Value) -> Result<T, String>) -> Option<T> {
        let resolved = entry.resolved(self.environment);
        let outcome = resolved.and_then(|value| read(&value).map_err(|message| entry.location.problem(message)));
        outcome.map_err(|problem| self.draft.errors.push(problem)).ok()
    }

    fn table<'e>(&mut self, entry: &'e Entry) -> &'e [Entry] {
        if !entry.is_table() {
            self.draft.errors.push(entry.location.problem("expected a table"));
        }
        &entry.entries
    }

    fn ignore<'k>(&mut self, entry: &Entry, known: impl IntoIterator<Item = &'k str>) {
        self.draft.warnings.push(entry.location.problem(format!("is ignored: {}", unknown("key", &entry.name, known))));
    }

    fn untranslated(&mut self, entry: &Entry, why: &str) {
        self.draft.notes.push(entry.location.problem(format!("has no equivalent: {why}")));
    }
}

fn tuning_keys<'a>() -> impl Iterator<Item = &'a str> {
    let translated = TRANSLATIONS.iter().map(|translation| translation.theirs);
    translated.chain(WITHOUT_EQUIVALENT.map(|(name, _)| name)).chain(["subscription_type"])
}
