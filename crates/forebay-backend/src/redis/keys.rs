//! The names of the keys in which Forebay keeps what a stream cannot. The prefix carries the format's version.

const PREFIX: &str = "forebay:v1";

/// A topic's keys, in the order in which the scripts take them: its stream, the marker of a stream that Forebay made,
/// and those of `streams.lua`.
pub fn of_topic(stream: &str) -> Vec<String> {
    [stream.into(), beside(stream, "created")].into_iter().chain(of_every_script(stream)).collect()
}

/// A subscription's keys at one topic, in the order of `progress.lua`.
pub fn of_feed(stream: &str, group: &str) -> Vec<String> {
    let own = ["state", "places", "tries", "dead", "redriven", "copies", "unbooked"];
    let own = own.iter().map(|kind| beside(stream, &format!("{kind}:{group}")));
    std::iter::once(stream.into()).chain(own).chain(of_every_script(stream)).collect()
}

fn of_every_script(stream: &str) -> [String; 4] {
    let [servers, ..] = of_owners();
    [beside(stream, "groups"), naming(stream), beside(stream, "affected"), servers]
}

pub fn naming(stream: &str) -> String {
    beside(stream, "ids")
}

pub fn continuity() -> String {
    format!("{PREFIX}:continuity")
}

pub fn idempotency(stream: &str, key: &str) -> String {
    beside(stream, &format!("seen:{key}"))
}

/// The keys of `owners.lua`.
pub fn of_owners() -> [String; 3] {
    ["servers", "epoch", "memos"].map(|kind| format!("{PREFIX}:{kind}"))
}

/// The keys of `catalog.lua`.
pub fn of_catalog() -> [String; 2] {
    ["records", "revisions"].map(|kind| format!("{PREFIX}:{kind}"))
}

pub fn audit() -> String {
    format!("{PREFIX}:audit")
}

pub fn lease(subscription: &str) -> String {
    format!("{PREFIX}:owner:{subscription}")
}

fn beside(stream: &str, name: &str) -> String {
    format!("{PREFIX}:{{{stream}}}:{name}")
}

/// A name that no other server, lease or attachment has.
pub fn unique_name() -> String {
    format!("{:032x}", fastrand::u128(..))
}
