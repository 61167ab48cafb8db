//! A domain as tables of `forebay.toml`.

use std::collections::BTreeMap;

use forebay::Table;
use serde_json::Value;

use super::tuning::Tuning;
use super::{DEFAULT_BROKER, Domain, model};
use crate::config::{Draft, Location};

/// Protean's profiles all set these, and so hide the server's values; Forebay's built-in ones leave them open.
const SET_BY_EVERY_PROFILE: [&str; 3] = ["dead_letter", "breaker_threshold", "breaker_reset"];

impl Domain {
    pub(super) fn write(&self, draft: &mut Draft) {
        if let Some(setting) = &self.drain_timeout {
            draft.offer(&["server", "shutdown_grace"], setting.written.clone(), &setting.location);
        }
        self.write_brokers(draft);
        self.write_defaults(draft);
        for (name, profile) in &self.profiles {
            write_profile(draft, name, profile);
        }
        // Protean's wait for a probe never grows, so it is always stated. A key here would hide the default profile's.
        if !default_profile_states_reset(draft) {
            offer(draft, ["defaults", "subscription"], only(model::base(), &["breaker_reset"]), &self.server.location);
        }
        self.write_handlers(draft);
    }

    fn write_brokers(&self, draft: &mut Draft) {
        for (name, url) in &self.brokers {
            draft.offer(&["backends", name, "url"], url.written.clone(), &url.location);
        }
        let Some(url) = self.brokers.get(DEFAULT_BROKER) else { return };
        draft.offer(&["defaults", "topic", "backend"], DEFAULT_BROKER, &url.location);
        if draft.get(&["defaults", "topic", "backend"]).is_some_and(|backend| backend == DEFAULT_BROKER) {
            draft.offer(&["defaults", "topic", "field"], "data", &url.location);
            draft.offer(&["defaults", "topic", "key_index"], "{topic}:__partitions__", &url.location);
            // A stream of Protean's has no deadline.
            draft.offer(&["defaults", "topic", "retention"], "forever", &url.location);
        }
    }

    fn write_defaults(&self, draft: &mut Draft) {
        let path = ["defaults", "subscription"];
        write_tuning(draft, path, "profile", &self.server);
        offer(draft, path, [("backoff".into(), "constant".into())].into_iter().collect(), &self.server.location);
        if draft.get(&["defaults", "subscription", "profile"]).is_none() {
            offer(draft, path, only(model::bare(), &["max_attempts"]), &self.server.location);
        }
    }

    fn write_handlers(&self, draft: &mut Draft) {
        let declared = draft.get(&["subscriptions"]).and_then(Value::as_object).into_iter().flat_map(Table::keys);
        let bound = declared.filter_map(|name| Some((name.clone(), self.handler_of(name)?)));
        let mut handlers: BTreeMap<String, &Tuning> = bound.collect();
        handlers.extend(self.handlers.iter().map(|(name, handler)| (name.clone(), handler)));
        for (name, handler) in handlers {
            // Without topics it is not yet a subscription: the file or a request makes it one.
            let section = if handler.settings.contains_key("topics") { "subscriptions" } else { "presets" };
            write_tuning(draft, [section, &name], "profile", handler);
            if let Some(choice) = &handler.profile {
                let lacks_reset = draft.get(&["defaults", "subscription", "breaker_reset"]).is_none();
                let is_needed =
                    |key: &&str| self.server.settings.contains_key(*key) || (lacks_reset && *key == "breaker_reset");
                let hidden = SET_BY_EVERY_PROFILE.into_iter().filter(is_needed);
                let values = model::profile_values(self, &choice.name);
                offer(draft, [section, &name], only(values, &hidden.collect::<Vec<_>>()), &choice.location);
            }
        }
    }
}

fn default_profile_states_reset(draft: &Draft) -> bool {
    let profile = draft.get(&["defaults", "subscription", "profile"]).and_then(Value::as_str);
    profile.is_some_and(|profile| draft.get(&["profiles", profile, "breaker_reset"]).is_some())
}

fn write_profile(draft: &mut Draft, name: &str, profile: &Tuning) {
    write_tuning(draft, ["profiles", name], "inherits", profile);
    if profile.profile.is_none() {
        offer(draft, ["profiles", name], model::base(), &profile.location);
    }
}

fn write_tuning(draft: &mut Draft, [section, name]: [&str; 2], profile_key: &str, tuning: &Tuning) {
    if let Some(choice) = &tuning.profile {
        draft.offer(&[section, name, profile_key], crate::config::escape(&choice.name), &choice.location);
    }
    for (key, setting) in &tuning.settings {
        draft.offer(&[section, name, key], setting.written.clone(), &setting.location);
    }
}

fn offer(draft: &mut Draft, [section, name]: [&str; 2], values: Table, location: &Location) {
    for (key, value) in values {
        draft.offer(&[section, name, &key], value, location);
    }
}

fn only(mut values: Table, keys: &[&str]) -> Table {
    values.retain(|key, _| keys.contains(&key.as_str()));
    values
}

/// Forebay trims a stream that someone else created only by its topic's own keys, so `retention_maxlen` has to
/// become one. `config` is what the draft resolves to so far.
pub(super) fn write_caps(draft: &mut Draft, config: &forebay::Config) {
    for (topic, readers) in super::review::readers_on_broker(config) {
        let settings = readers.iter().map(|(_, subscription)| &subscription.settings);
        let stated = config.resolve_declared_topic(&topic).ok().is_some_and(|topic| topic.is_written("max_events"));
        let Some(cap) = forebay_core::trim::event_cap(None, settings).filter(|_| !stated) else { continue };
        let location = draft.locations.near(&["defaults", "topic", "key_index"]);
        draft.offer(&["topics", &topic, "max_events"], cap, &Location { line: None, key: String::new(), ..location });
    }
}
