//! Bunny's `config.yml`, with its defaults, checked.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::time::Duration;

use forebay::transport::Endpoint;
use forebay::{Backoff, DeadLetterPolicy, RetryPolicy};
use forebay_core::names::nearest;
use forebay_core::settings::keys::{ATTEMPTS_MAX, BACKOFF};
use forebay_core::settings::{DeadLetterRoutes, Secret};
use serde_json::Value;

use super::identity::{Gate, Identity};
use super::payload::Payload;
use super::translate::topic_name;
use super::yaml::{Node, Shape};
use crate::config::{ConfigError, Environment, Location, Problem};

pub const CONNECTION_VARIABLE: &str = "BRP_CONN_STR";
/// Stands for `prefetch: 0`, which is unlimited.
const PREFETCH_UNLIMITED: u32 = 1000;
/// The longest wait that Bunny's timers can hold.
const WAIT_MAX: Duration = Duration::from_millis(i32::MAX as u64);

const LISTS: [&str; 4] = ["publishers", "consumers", "subscribers", "identities"];
const PUBLISHER_KEYS: [&str; 5] = ["queueName", "contentType", "confirm", "schema", "identities"];
const SUBSCRIBER_KEYS: [&str; 9] = [
    "queueName",
    "target",
    "prefetch",
    "timeout",
    "backoffStrategy",
    "retries",
    "retryDelay",
    "deadLetterPolicy",
    "deadLetterQueueName",
];
/// Bunny's `dlq` lets the event go once another queue has it.
const POLICIES: [(&str, (DeadLetterPolicy, bool)); 3] = [
    ("requeue", (DeadLetterPolicy::Requeue, false)),
    ("discard", (DeadLetterPolicy::Discard, false)),
    ("dlq", (DeadLetterPolicy::Discard, true)),
];

#[derive(Clone, Debug)]
pub(super) struct Queue {
    pub name: String,
    /// Also the name of its subscription.
    pub topic: String,
    pub location: Location,
}

#[derive(Debug)]
pub(super) struct Publisher {
    pub queue: Queue,
    pub payload: Payload,
    pub gate: Gate,
}

#[derive(Debug)]
pub(super) struct Consumer {
    pub queue: Queue,
    pub gate: Gate,
}

#[derive(Debug)]
pub(super) struct Subscriber {
    pub queue: Queue,
    pub target: Secret,
    pub prefetch: u32,
    pub timeout: Duration,
    pub retry: RetryPolicy,
    pub dead_letter_queue: Option<Queue>,
}

#[derive(Debug)]
pub struct BunnyFile {
    pub(crate) path: PathBuf,
    pub(super) publishers: Vec<Publisher>,
    pub(super) consumers: Vec<Consumer>,
    pub(super) subscribers: Vec<Subscriber>,
    pub(super) on_broker: bool,
    pub(super) warnings: Vec<Problem>,
    pub(super) notes: Vec<Problem>,
}

impl BunnyFile {
    pub fn read(path: &Path, environment: Environment) -> Result<Self, ConfigError> {
        let root = Node::read(path)?;
        let mut reader = Reader::default();
        reader.check_keys(&root, &LISTS);
        for node in reader.entries(&root, "identities", &["name", "token"]) {
            reader.identity(node, environment);
        }
        let publishers = reader.entries(&root, "publishers", &PUBLISHER_KEYS);
        let publishers: Vec<_> = publishers.into_iter().filter_map(|node| reader.publisher(node)).collect();
        let consumers = reader.entries(&root, "consumers", &["queueName", "identities"]);
        let consumers: Vec<_> = consumers.into_iter().filter_map(|node| reader.consumer(node)).collect();
        let subscribers = reader.entries(&root, "subscribers", &SUBSCRIBER_KEYS);
        let subscribers: Vec<_> = subscribers.into_iter().filter_map(|node| reader.subscriber(node)).collect();
        reader.refuse_loops(&subscribers);
        reader.refuse_repeats("publisher", publishers.iter().map(|publisher| &publisher.queue));
        reader.refuse_repeats("consumer", consumers.iter().map(|consumer| &consumer.queue));

        let url = environment(CONNECTION_VARIABLE).map(|url| url.trim().to_ascii_lowercase());
        if url.as_ref().is_some_and(|url| !url.starts_with("amqp://") && !url.starts_with("amqps://")) {
            let message = "expected a URL that starts with amqp:// or amqps://; to use the embedded store, unset it";
            reader.errors.push(Location { key: CONNECTION_VARIABLE.into(), ..Location::default() }.problem(message));
        }
        let Reader { errors, warnings, notes, .. } = reader;
        ConfigError::check(errors)?;
        Ok(Self { path: path.into(), publishers, consumers, subscribers, on_broker: url.is_some(), warnings, notes })
    }
}

/// Gathers every problem. After one, a method gives a stand-in or `None`, so that reading can go on.
#[derive(Default)]
struct Reader {
    identities: HashMap<String, Identity>,
    errors: Vec<Problem>,
    warnings: Vec<Problem>,
    notes: Vec<Problem>,
}

impl Reader {
    fn refuse<T>(&mut self, node: &Node, key: &str, message: impl Into<String>) -> Option<T> {
        self.errors.push(node.location_of(key).problem(message));
        None
    }

    fn warn(&mut self, node: &Node, key: &str, message: impl Into<String>) {
        self.warnings.push(node.location_of(key).problem(message));
    }

    /// Says whether `node` is a mapping.
    fn check_keys(&mut self, node: &Node, known: &[&str]) -> bool {
        let Shape::Map(entries) = &node.shape else {
            self.errors.push(node.location.problem(format!("expected a mapping with keys from {}", known.join(", "))));
            return false;
        };
        for (key, _) in entries.iter().filter(|(key, _)| !known.contains(&key.as_str())) {
            let advice = match nearest(key, known.iter().copied()) {
                Some("identities") if !node.location.key.is_empty() && node.get("identities").is_none() => {
                    ", so this route is open to all; did you mean identities?".into()
                }
                Some(twin) => format!("; did you mean {twin}?"),
                None => String::new(),
            };
            self.warn(node, key, format!("unknown key, which is ignored{advice}"));
        }
        true
    }

    fn list<'a>(&mut self, node: &'a Node, key: &str) -> &'a [Node] {
        match node.get(key).map(|list| &list.shape) {
            None => &[],
            Some(Shape::List(items)) => items,
            Some(_) => self.refuse(node, key, "expected a list; an empty one is written []").unwrap_or_default(),
        }
    }

    fn entries<'a>(&mut self, root: &'a Node, key: &str, known: &[&str]) -> Vec<&'a Node> {
        self.list(root, key).iter().filter(|node| self.check_keys(node, known)).collect()
    }

    fn scalar<T>(&mut self, node: &Node, key: &str, expected: &str, read: impl Fn(&Value) -> Option<T>) -> Option<T> {
        let value = read(&node.get(key)?.to_json());
        value.or_else(|| self.refuse(node, key, format!("expected {expected}")))
    }

    fn text(&mut self, node: &Node, key: &str) -> Option<String> {
        self.scalar(node, key, "text, in quotes if it looks like anything else", |value| {
            value.as_str().map(String::from)
        })
    }

    fn required_text(&mut self, node: &Node, key: &str) -> Option<String> {
        if node.get(key).is_none() { self.refuse(node, key, "this key is required") } else { self.text(node, key) }
    }

    fn number(&mut self, node: &Node, key: &str, default: f64) -> f64 {
        self.scalar(node, key, "a number, without quotes", Value::as_f64).unwrap_or(default)
    }

    /// A number that has the effect of 0 when it is negative.
    fn amount(&mut self, node: &Node, key: &str, default: f64) -> f64 {
        let number = self.number(node, key, default);
        if number < 0.0 {
            self.warn(node, key, "is negative, and acts as 0");
        }
        number.max(0.0)
    }

    fn word<T: Copy>(&mut self, node: &Node, key: &str, words: &[(&str, T)]) -> Option<T> {
        let written = self.text(node, key)?;
        words.iter().find(|(word, _)| *word == written).map(|(_, meaning)| *meaning).or_else(|| {
            let names: Vec<&str> = words.iter().map(|(word, _)| *word).collect();
            let twin = nearest(&written, names.iter().copied()).map(|twin| format!("; did you mean {twin}?"));
            self.refuse(
                node,
                key,
                format!("{written:?} is not one of {}{}", names.join(", "), twin.unwrap_or_default()),
            )
        })
    }

    fn queue(&mut self, node: &Node, key: &str) -> Option<Queue> {
        let name = self.required_text(node, key)?;
        if !(1..=255).contains(&name.len()) || name.contains('\0') {
            return self.refuse(node, key, "a queue's name is 1 to 255 bytes");
        }
        Some(Queue { topic: topic_name(&name), name, location: node.location_of(key) })
    }

    fn refuse_repeats<'a>(&mut self, role: &str, queues: impl Iterator<Item = &'a Queue>) {
        let mut seen = HashSet::new();
        let repeats = queues.filter(|queue| !seen.insert(&queue.name));
        self.errors.extend(repeats.map(|queue| queue.location.problem(format!("{} already has a {role}", queue.name))));
    }

    fn identity(&mut self, node: &Node, environment: Environment) {
        let Some(name) = self.required_text(node, "name") else { return };
        let variable = format!("BRP_TOKEN_{name}");
        let token = self.text(node, "token").filter(|token| !token.is_empty()).or_else(|| environment(&variable));
        match &token {
            None => {
                _ = self.refuse::<()>(node, "token", format!("{name} has no token here, and {variable} is not set"))
            }
            Some(token) if token.is_empty() => {
                self.warn(node, "token", format!("{variable} is empty: {name} is shut out"))
            }
            Some(_) => {}
        }
        if self.identities.contains_key(&name) {
            return self.warn(node, "name", format!("{name} is defined earlier, so this entry is ignored"));
        }
        self.identities.insert(name.clone(), Identity::new(name, &token.unwrap_or_default()));
    }

    fn gate(&mut self, node: &Node) -> Gate {
        let mut admitted = Vec::new();
        for item in self.list(node, "identities") {
            match item.to_json().as_str().map(|name| self.identities.get(name).ok_or(name)) {
                Some(Ok(identity)) => admitted.push(identity.clone()),
                Some(Err(name)) => {
                    let message = forebay_core::settings::key::unknown(
                        "identity",
                        name,
                        self.identities.keys().map(|name| &**name),
                    );
                    self.errors.push(item.location.problem(message));
                }
                None => self.errors.push(item.location.problem("expected an identity's name")),
            }
        }
        Gate::new(admitted)
    }

    fn publisher(&mut self, node: &Node) -> Option<Publisher> {
        let is_json = self.word(node, "contentType", &[("binary", false), ("json", true)]).unwrap_or(false);
        if self.scalar(node, "confirm", "true or false", Value::as_bool) == Some(false) {
            self.notes.push(node.location_of("confirm").problem("has no effect: every publish is confirmed"));
        }
        let payload = match self.scalar(node, "schema", "a mapping", |value| value.is_object().then(|| value.clone())) {
            None if is_json => Some(Payload::Json(None)),
            Some(schema) if is_json => Payload::typed(schema).map_or_else(|why| self.refuse(node, "schema", why), Some),
            unused => {
                if unused.is_some() {
                    self.warn(node, "schema", "has no effect unless contentType is json");
                }
                Some(Payload::Binary)
            }
        };
        let gate = self.gate(node);
        Some(Publisher { queue: self.queue(node, "queueName")?, payload: payload?, gate })
    }

    fn consumer(&mut self, node: &Node) -> Option<Consumer> {
        Some(Consumer { gate: self.gate(node), queue: self.queue(node, "queueName")? })
    }

    fn subscriber(&mut self, node: &Node) -> Option<Subscriber> {
        let queue = self.queue(node, "queueName");
        let target = self.required_text(node, "target").and_then(|url| match Endpoint::new(&url, None) {
            Ok(_) => Some(Secret::new(url)),
            Err(why) => self.refuse(node, "target", why),
        });
        let prefetch = match self.number(node, "prefetch", 10.0) {
            0.0..1.0 => Some(PREFETCH_UNLIMITED),
            count @ 1.0..=65_535.0 => Some(count as u32),
            _ => self.refuse(node, "prefetch", "expected 0 to 65535"),
        };
        let timeout = match self.number(node, "timeout", 2000.0) {
            0.0 => Some(WAIT_MAX),
            ..0.0 => self.refuse(node, "timeout", "is negative, so every push would time out; 0 means no limit"),
            millis => Some(wait(millis.ceil())),
        };
        let mut retry = RetryPolicy::default();
        retry.max_attempts = (self.amount(node, "retries", 5.0) as u32).saturating_add(1).min(ATTEMPTS_MAX);
        retry.backoff = self.word(node, "backoffStrategy", BACKOFF.0).unwrap_or(Backoff::Linear);
        (retry.retry_delay, retry.max_retry_delay) = (wait(self.amount(node, "retryDelay", 1000.0)), WAIT_MAX);
        let (policy, moves) = self.word(node, "deadLetterPolicy", &POLICIES).unwrap_or(POLICIES[0].1);
        let dead_letter_queue = self.dead_letter_queue(node, moves, queue.as_ref()?);
        retry.dead_letter = policy;
        retry.dead_letter_topic = dead_letter_queue.as_ref().map(|queue| queue.topic.clone());
        Some(Subscriber {
            queue: queue?,
            target: target?,
            prefetch: prefetch?,
            timeout: timeout?,
            retry,
            dead_letter_queue,
        })
    }

    fn dead_letter_queue(&mut self, node: &Node, is_wanted: bool, own: &Queue) -> Option<Queue> {
        const KEY: &str = "deadLetterQueueName";
        match (is_wanted, node.get(KEY)) {
            (false, None) => None,
            (false, Some(_)) => {
                self.warn(node, KEY, "has no effect unless deadLetterPolicy is dlq");
                None
            }
            (true, None) => {
                self.refuse(node, KEY, format!("is required, since {}'s deadLetterPolicy is dlq", own.name))
            }
            (true, Some(_)) => self.queue(node, KEY),
        }
    }

    /// A subscription has only its first subscriber's settings, so the others' loops show nowhere else.
    fn refuse_loops(&mut self, subscribers: &[Subscriber]) {
        let moves =
            || subscribers.iter().filter_map(|each| Some((&each.queue.topic, each.dead_letter_queue.as_ref()?)));
        let mut routes = DeadLetterRoutes::default();
        moves().for_each(|(own, dead)| routes.add(own, own, &dead.topic));
        for (own, dead) in moves() {
            let found = routes.find_loop(own, std::slice::from_ref(own), &dead.topic);
            self.errors.extend(found.map(|why| dead.location.problem(why)));
        }
    }
}

fn wait(millis: f64) -> Duration {
    Duration::from_millis(millis as u64).min(WAIT_MAX)
}
