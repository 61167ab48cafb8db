//! Tests of the library, on the real embedded store.

mod bounds;
mod compute;
mod handlers;
mod history;
mod isolation;
mod layers;
mod matching;
mod model;
#[cfg(feature = "postgres")]
mod outbox;
mod schemas;
#[cfg(feature = "postgres")]
mod shared_store;
mod status;
mod topics;
mod transport;
mod webhooks;

use std::time::Duration;

use forebay::{Forebay, Ledger, NewEvent, Pull};

async fn until<T>(what: impl Fn() -> String, mut condition: impl FnMut() -> Option<T>) -> T {
    let deadline = tokio::time::Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(value) = condition() {
            return value;
        }
        assert!(tokio::time::Instant::now() < deadline, "waited in vain for {}", what());
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

fn ledger(forebay: &Forebay) -> Ledger {
    forebay.subscription("s").unwrap().ledger
}

async fn settles(forebay: &Forebay, holds: impl Fn(Ledger) -> bool) {
    until(|| format!("the ledger, which is {:?}", ledger(forebay)), || holds(ledger(forebay)).then_some(())).await;
}

async fn open(settings: serde_json::Value) -> (Forebay, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    let forebay = Forebay::open(&folder).await.unwrap();
    forebay.set_subscription("s", settings).await.unwrap();
    (forebay, folder)
}

fn number(n: usize) -> NewEvent {
    NewEvent::json(&n).unwrap()
}

fn pull(max: usize, wait: Duration) -> Pull {
    let mut pull = Pull::waiting(wait);
    (pull.max, pull.lease) = (Some(max), Some(Duration::from_secs(600)));
    pull
}
