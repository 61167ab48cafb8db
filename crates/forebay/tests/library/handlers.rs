use std::sync::Arc;
use std::time::Duration;

use forebay::{Delivery, Error, Failure, Forebay, HandlerOptions, Mode, Options, RetryPolicy};
use parking_lot::Mutex;
use serde_json::json;
use tokio::sync::{Semaphore, mpsc};

use crate::{ledger, number, open, settles};

#[tokio::test(flavor = "multi_thread")]
async fn each_key_arrives_in_order_through_failures() {
    let (forebay, _folder) = open(json!({"topics": ["t"], "retry_delay": "1ms", "breaker_threshold": 0})).await;
    let seen = Arc::new(Mutex::new(Vec::new()));
    let log = seen.clone();
    let handler = move |delivery: Delivery| {
        let log = log.clone();
        async move {
            let n: usize = delivery.event.data()?;
            if n.is_multiple_of(7) && delivery.attempt < 3 {
                return Err(Failure::new("not yet"));
            }
            log.lock().push(n);
            Ok(())
        }
    };
    forebay.handle("s", handler).await.unwrap();
    forebay.publish_batch("t", (0..300).map(|n| number(n).with_key(&(n % 5).to_string())).collect()).await.unwrap();

    settles(&forebay, |ledger| ledger.acked == 300).await;
    assert_eq!(forebay.subscription("s").unwrap().mode, Mode::Handler);
    for key in 0..5 {
        let of_key: Vec<_> = seen.lock().iter().copied().filter(|n| n % 5 == key).collect();
        assert_eq!(of_key, (key..300).step_by(5).collect::<Vec<_>>());
    }
}

#[tokio::test]
async fn an_error_a_panic_and_a_hang_each_spend_an_attempt_and_say_why() {
    let (forebay, _folder) = open(json!({"topics": ["t"], "max_attempts": 1, "timeout": "200ms"})).await;
    let handler = |delivery: Delivery| async move {
        match delivery.event.data()? {
            0 => Err(Failure::new("no such order")),
            1 => panic!("index out of range"),
            _ => std::future::pending().await,
        }
    };
    forebay.handle("s", handler).await.unwrap();
    forebay.publish_batch("t", (0..3).map(number).collect()).await.unwrap();

    settles(&forebay, |ledger| ledger.dead == 3).await;
    let mut errors: Vec<_> =
        forebay.dead_letters("s", None, 10).await.unwrap().items.into_iter().map(|letter| letter.error).collect();
    errors.sort();
    assert_eq!(errors, ["no such order", "the handler panicked: index out of range", "the handler took over 200ms"]);
}

#[tokio::test]
async fn competing_handlers_keep_their_own_limits_and_retries() {
    let (forebay, _folder) = open(json!({"topics": ["t"], "breaker_threshold": 0})).await;
    let mut narrow = HandlerOptions::default();
    narrow.concurrency = Some(2);
    forebay.handle_with("s", narrow, |_| std::future::pending()).await.unwrap();
    let (mut strict, mut once) = (HandlerOptions::default(), RetryPolicy::default());
    once.max_attempts = 1;
    strict.retry = Some(once);
    forebay.handle_with("s", strict, |_| async { Err(Failure::new("no")) }).await.unwrap();

    forebay.publish_batch("t", (0..20).map(number).collect()).await.unwrap();
    settles(&forebay, |ledger| (ledger.dead, ledger.pending) == (18, 2)).await;
}

#[tokio::test]
async fn a_push_subscription_takes_no_handler() {
    let (forebay, _folder) = open(json!({"topics": ["t"], "target": "http://127.0.0.1:9/"})).await;
    assert!(matches!(forebay.handle("s", |_| async { Ok(()) }).await, Err(Error::Conflict(_))));
}

#[tokio::test]
async fn a_shutdown_waits_for_a_handler_and_one_cut_short_spends_no_attempt() {
    let folder = tempfile::tempdir().unwrap();
    let mut options = Options::new(folder.path());
    options.config.engine.shutdown_grace = Duration::from_secs(2);
    let forebay = Forebay::start(options).await.unwrap();
    forebay.set_subscription("s", json!({"topics": ["t"]})).await.unwrap();
    let gate = Arc::new(Semaphore::new(0));
    let handler_gate = gate.clone();
    let handler = move |_| {
        let gate = handler_gate.clone();
        async move { Ok(gate.acquire().await.map(tokio::sync::SemaphorePermit::forget)?) }
    };
    forebay.handle("s", handler).await.unwrap();
    forebay.publish_batch("t", (0..2).map(number).collect()).await.unwrap();
    settles(&forebay, |ledger| ledger.pending == 2).await;

    forebay.drain();
    gate.add_permits(1);
    forebay.shutdown().await;

    let forebay = Forebay::open(&folder).await.unwrap();
    assert_eq!((ledger(&forebay).acked, ledger(&forebay).lag), (1, 1));
    let (attempts, mut seen) = mpsc::unbounded_channel();
    forebay
        .handle("s", move |delivery: Delivery| {
            std::future::ready(attempts.send(delivery.attempt).map_err(Failure::from))
        })
        .await
        .unwrap();
    assert_eq!(seen.recv().await, Some(1));
}

#[tokio::test]
async fn a_handlers_own_options_are_checked() {
    let (forebay, _folder) = open(json!({"topics": ["t"]})).await;
    let refusal = async |set: fn(&mut HandlerOptions, &mut RetryPolicy)| {
        let (mut options, mut retry) = (HandlerOptions::default(), RetryPolicy::default());
        set(&mut options, &mut retry);
        options.retry = Some(retry);
        forebay.handle_with("s", options, |_| async { Ok(()) }).await.unwrap_err().to_string()
    };
    assert!(refusal(|options, _| options.concurrency = Some(0)).await.contains("concurrency"));
    assert!(refusal(|options, _| options.timeout = Some(Duration::ZERO)).await.contains("timeout"));
    assert!(refusal(|_, retry| retry.max_attempts = 0).await.contains("max_attempts"));
    assert!(refusal(|_, retry| retry.dead_letter_topic = Some("t".into())).await.contains("loop"));
}

#[test]
fn a_boxed_error_or_a_text_becomes_a_failure() {
    let boxed: Box<dyn std::error::Error + Send + Sync> = "boxed".into();
    assert_eq!([Failure::from(boxed).reason, Failure::from("text").reason], ["boxed", "text"]);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_worker_that_a_handler_blocks_is_reported_stuck_until_it_goes_on() {
    let (forebay, _folder) = open(json!({"topics": ["t"], "timeout": "10m"})).await;
    forebay.publish("t", number(0)).await.unwrap();
    let (release, gate) = std::sync::mpsc::channel::<()>();
    let (gate, mut options) = (Arc::new(Mutex::new(gate)), HandlerOptions::default());
    options.only_waits = true;
    let blocking = move |_| {
        let gate = gate.clone();
        async move { Ok(gate.lock().recv()?) }
    };
    forebay.handle_with("s", options, blocking).await.unwrap();
    // The blocked thread may be the one that drives the runtime's timers.
    let is_stuck = || {
        std::thread::sleep(Duration::from_millis(100));
        forebay.health().stuck_workers == ["s"]
    };
    assert!(std::iter::repeat_with(is_stuck).take(1200).any(|stuck| stuck));
    release.send(()).unwrap();
    settles(&forebay, |ledger| ledger.acked == 1).await;
    assert!(forebay.health().stuck_workers.is_empty());
}
