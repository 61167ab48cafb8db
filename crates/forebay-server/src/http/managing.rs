//! Holds the settings that a `manage` token sends to what that token may set.
//!
//! The keys are listed by who may set them. One that is in no list is an admin's, so a new setting is safe by default.

use forebay::{Config, Error, SettingError, Table};
use forebay_core::catalog::SubscriptionDefinition;
use forebay_core::matching::Match;
use forebay_core::settings::{SubscriptionSettings, keys};
use serde_json::Value;

use super::{Access, Caller, Problem};

/// Which events go where, and in what form.
const OF_THE_ENDPOINT: &[&str] = &[
    "topics",
    "match",
    "filter",
    "start",
    "order_by",
    "target",
    "headers",
    "signing_secret",
    "push_batch",
    "overflow",
];
/// How much of the server a subscription takes, and how its operator sees it. A pinned token may not set these.
#[rustfmt::skip]
const OF_THE_OPERATOR: &[&str] = &[
    "labels", "monitored", "forward_attributes", "record_attempts", "concurrency", "adaptive", "batch_size",
    "rate_limit", "timeout", "max_attempts", "backoff", "retry_delay", "max_retry_delay", "retry_schedule",
    "dead_letter", "dead_letter_topic", "breaker_threshold", "breaker_reset", "disable_after", "disable_on",
    "max_backlog", "max_backlog_bytes", "max_backlog_age", "absent_after", "resume", "expire_after", "stall_after",
];
/// Those that decide whether a subscription blocks its topics' publishers, and when.
const OF_THE_BOUND: &[&str] = &["topics", "profile", "max_backlog", "max_backlog_bytes", "overflow"];

/// A `PUT` or a `PATCH` of one subscription, by a caller who is no admin.
pub struct ManagedChange<'a> {
    pub caller: &'a Caller,
    pub config: &'a Config,
    pub name: &'a str,
    /// The subscription as it is, if there is one.
    pub present: Option<&'a SubscriptionDefinition>,
    pub replaces: bool,
}

impl ManagedChange<'_> {
    /// The keys to set in place of those that were sent.
    pub fn confine(&self, sent: Table) -> Result<Table, Problem> {
        let mut keys = self.settable(sent)?;
        let own = self.present.iter().flat_map(|present| present.own.iter());
        let own = own.map(|(key, value)| (key.clone(), value.clone()));
        if self.replaces {
            // `overflow` goes with the bounds, which may not be the caller's.
            let stays = |key: &str| !self.may_set(key) || (key == "overflow" && !self.may_set("max_backlog"));
            own.clone().filter(|(key, _)| stays(key)).for_each(|(key, value)| _ = keys.entry(key).or_insert(value));
        }
        let mut after: Table = own.filter(|_| !self.replaces).chain(keys.clone()).collect();
        if let Some(pinned) = self.pinned_match(after.get("match"))? {
            keys.insert("match".into(), pinned);
            if self.present.is_none() {
                keys.insert("monitored".into(), false.into());
            }
        }
        self.check_dead_letter_topic(&keys)?;
        self.check_carried_headers(&keys)?;
        after.retain(|key, value| OF_THE_BOUND.contains(&key.as_str()) && !value.is_null());
        let settings = self.config.resolve_subscription(self.name, &after).map_err(Error::from)?.settings;
        if let Some(topic) = settings.topics.iter().find(|topic| !self.caller.may_subscribe(topic)) {
            return Err(self.refusal("topics", format!("does not have `subscribe` for {topic}")));
        }
        self.check_bound(&settings)?;
        // Stated, so that they hold even if someone else's change comes between this check and the change.
        keys.insert("topics".into(), settings.topics.into());
        Ok(keys)
    }

    fn refusal(&self, key: &str, why: impl std::fmt::Display) -> Problem {
        Problem::forbidden(format!("{key}: the token {} {why}", self.caller.name()))
    }

    fn may_set(&self, key: &str) -> bool {
        OF_THE_ENDPOINT.contains(&key) || (OF_THE_OPERATOR.contains(&key) && self.caller.pins().next().is_none())
    }

    fn is_restated(&self, key: &str, value: &Value) -> bool {
        self.present.and_then(|present| present.resolved.shown.get(key)).unwrap_or(&Value::Null) == value
    }

    /// Leaves out the keys that are not the caller's to set, if they only restate what the status shows.
    fn settable(&self, mut sent: Table) -> Result<Table, Problem> {
        // An unknown key is left for the engine, which names the nearest right one.
        let is_theirs = |key: &str| self.may_set(key) || keys::SUBSCRIPTION.iter().all(|known| known.name != key);
        if let Some((key, _)) = sent.iter().find(|(key, value)| !is_theirs(key) && !self.is_restated(key, value)) {
            let whose = match OF_THE_OPERATOR.contains(&key.as_str()) {
                true => "is pinned by a `match`, and may not set this",
                false => "may not set this; it takes `admin`",
            };
            return Err(self.refusal(key, whose));
        }
        sent.retain(|key, _| is_theirs(key));
        Ok(sent)
    }

    /// The subscription's `match`, with what it leaves out of the token's. `None` if the token is not pinned.
    fn pinned_match(&self, stated: Option<&Value>) -> Result<Option<Value>, Problem> {
        let Some(own_pin) = self.caller.pins().next() else { return Ok(None) };
        let wrong = |why: String| Problem::unprocessable(why).within("match");
        let stated = stated.filter(|stated| !stated.is_null()).map(Match::from_value).transpose().map_err(wrong)?;
        let filled = Match::filled(stated.as_ref(), own_pin).map_err(wrong)?;
        match self.caller.pins().all(|pin| filled.is_within(pin)) {
            true => Ok(Some(filled.to_value())),
            false => Err(self.refusal("match", "is pinned to other values")),
        }
    }

    fn check_dead_letter_topic(&self, keys: &Table) -> Result<(), Problem> {
        const KEY: &str = "dead_letter_topic";
        match keys.get(KEY).filter(|topic| !topic.is_null() && !self.is_restated(KEY, topic)) {
            Some(topic) if !self.caller.may(Access::Publish, topic.as_str().unwrap_or_default(), None) => {
                Err(self.refusal(KEY, format!("does not have `publish` for {topic}")))
            }
            _ => Ok(()),
        }
    }

    /// A header's value is never shown, and may be the operator's. So it must not follow the target to another URL.
    fn check_carried_headers(&self, keys: &Table) -> Result<(), Problem> {
        let Some(present) = self.present.filter(|_| self.caller.pins().next().is_some()) else { return Ok(()) };
        let target = present.settings().target.as_ref().map(|target| target.expose());
        if keys.get("target").and_then(Value::as_str).is_none_or(|new| Some(new) == target) {
            return Ok(());
        }
        let headers_without = |left_out: &[&str]| {
            let mut own = present.own.clone();
            own.retain(|key, _| !left_out.contains(&key.as_str()));
            self.config.resolve_subscription(self.name, &own).map(|it| it.settings.headers).unwrap_or_default()
        };
        let sent = keys.get("headers");
        let drops_own = self.replaces || sent.is_some_and(Value::is_null);
        let carried = if drops_own { headers_without(&["headers"]) } else { present.settings().headers.clone() };
        let of_everyone = headers_without(&["headers", "profile"]);
        let is_sent = |name: &str| {
            sent.and_then(Value::as_object).is_some_and(|sent| sent.keys().any(|key| key.eq_ignore_ascii_case(name)))
        };
        match carried.iter().find(|(name, value)| of_everyone.get(*name) != Some(value) && !is_sent(name)) {
            Some((name, _)) => {
                Err(self.refusal("target", format!("must state the header {name} again to change this")))
            }
            None => Ok(()),
        }
    }

    /// A bound that blocks holds up the events of everyone on the topic. One that an admin has set must stay as it is.
    fn check_bound(&self, after: &SubscriptionSettings) -> Result<(), Problem> {
        let bound = |it: &SubscriptionSettings| (it.topics.clone(), it.max_backlog, it.max_backlog_bytes, it.overflow);
        let before = self.present.map(SubscriptionDefinition::settings);
        if before.is_some_and(|before| before.blocks_publishers() && bound(before) != bound(after)) {
            return Err(self.refusal("overflow", "may not change a bound that blocks publishers; it takes `admin`"));
        }
        if after.blocks_publishers() && before.is_none_or(|before| bound(before) != bound(after)) {
            let why = "may not set a bound that blocks publishers; choose \"drop-oldest\" or \"drop-newest\"";
            return Err(self.refusal("overflow", why));
        }
        Ok(())
    }
}

/// The engine's refusal of settings, without the names of the other subscriptions that they clash with.
pub fn without_others(error: Error, name: &str) -> Error {
    let Error::Settings(errors) = error else { return error };
    let reworded = |error: SettingError| {
        let key = error.path.last().map_or("topics", String::as_str);
        let is_anothers = matches!(&error.path[..], [kind, whose, ..] if kind == "subscriptions" && whose != name);
        if is_anothers || error.message.ends_with(" has it") || error.message.contains("through the subscription") {
            return SettingError::new(&["subscriptions", name, key], "clashes with another subscription's settings");
        }
        error
    };
    Error::Settings(errors.into_iter().map(reworded).collect())
}
