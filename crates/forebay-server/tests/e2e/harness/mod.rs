//! A server process, a recording push target, and ways to wait. Everything blocks, so tests need no `async`.
//!
//! ```ignore
//! let target = Target::start();
//! let server = Server::start(&subscription("s", "t", &format!("target = {:?}", target.url)));
//! server.publish("t", json!({"n": 1}));
//! server.settles("s", &[("acked", 1)]);
//! assert_eq!(server.cli(&["doctor"]).code, 0);
//! ```
#![allow(dead_code, unused_imports, reason = "a toolbox for every test module")]

mod broker;
#[cfg(feature = "rabbitmq")]
mod neighbour;
mod request;
mod server;
mod store;
mod target;

use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub(crate) use broker::on_each_broker;
pub use broker::{Cable, broker_url, fresh_name, on_broker};
#[cfg(feature = "rabbitmq")]
pub use neighbour::Neighbour;
pub use request::{Reply, Request};
pub use rustix::process::Signal;
pub use serde_json::{Value, json};
pub use server::{Ran, Server, forebay, run};
pub use store::Store;
pub use target::{Push, Response, Target};

/// Generous, for a loaded machine: a passing test never waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

static RUNTIME: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());

/// Waits until `look` gives something.
#[track_caller]
pub fn until_some<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    until_seen(what, || look().map(Hidden), Option::is_some).unwrap().0
}

/// Waits until `condition` holds.
#[track_caller]
pub fn until(what: &str, condition: impl FnMut() -> bool) {
    until_seen(what, condition, |holds| *holds);
}

/// Waits until what `look` gives is `good`, and shows the last one if it never is.
#[track_caller]
pub fn until_seen<T: Debug>(what: &str, mut look: impl FnMut() -> T, good: impl Fn(&T) -> bool) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        let seen = look();
        if good(&seen) {
            return seen;
        }
        assert!(Instant::now() < deadline, "waited {PATIENCE:?} for {what}, and last saw {seen:?}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

struct Hidden<T>(T);

impl<T> Debug for Hidden<T> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("..")
    }
}

/// A `[subscriptions.NAME]` table on one topic; `keys` is more lines of TOML.
pub fn subscription(name: &str, topic: &str, keys: &str) -> String {
    format!("[subscriptions.{name:?}]\ntopics = [{topic:?}]\n{keys}\n")
}

/// The `n` of each event that [`Server::publish_numbers`] made.
pub fn numbers(events: &[Value]) -> Vec<u64> {
    events.iter().map(|event| event["data"]["n"].as_u64().unwrap()).collect()
}

pub fn receipts(events: &[Value]) -> Vec<Value> {
    events.iter().map(|event| event["receipt"].clone()).collect()
}

/// Writes a new self-signed certificate for loopback as `NAME.pem`, and its key as `NAME.key`.
pub fn certificate(folder: &Path, name: &str) -> (PathBuf, PathBuf) {
    let made = rcgen::generate_simple_self_signed(["localhost".to_owned(), "127.0.0.1".to_owned()]).unwrap();
    let (cert, key) = (folder.join(format!("{name}.pem")), folder.join(format!("{name}.key")));
    std::fs::write(&cert, made.cert.pem()).unwrap();
    std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    (cert, key)
}
