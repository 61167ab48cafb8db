//! Logging in, TLS, and a connection or queue that goes silent.

use std::time::{Duration, Instant};

use forebay_backend::{Claim, Error, FeedSpec, TopicSpec};
use forebay_core::feed::Request;
use forebay_core::ledger::Disposition;
use forebay_core::settings::{Durability, Start};
use futures_util::future::join_all;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use super::start;
use crate::reader::Reader;
use crate::rig::{RABBITMQ, Rig, numbered, own, publish, topic_spec, until};

/// Stands between a client and the broker, and can change what the client sends or hold everything up.
pub struct Relay {
    pub url: String,
    /// How many connections are held up, counting from the first.
    frozen: watch::Sender<usize>,
    accepted: watch::Receiver<usize>,
}

impl Relay {
    pub async fn start(broker: &str, edit: fn(&mut [u8])) -> Self {
        let (listener, mut url) = (TcpListener::bind("127.0.0.1:0").await.unwrap(), url::Url::parse(broker).unwrap());
        let (port, (frozen, watching)) = (url.port().unwrap(), watch::channel(0));
        let (count, accepted) = watch::channel(0);
        url.set_port(Some(listener.local_addr().unwrap().port())).unwrap();
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                count.send_modify(|count| *count += 1);
                let number = *count.borrow();
                let (from_client, to_client) = client.into_split();
                let (from_broker, to_broker) = TcpStream::connect(("127.0.0.1", port)).await.unwrap().into_split();
                tokio::spawn(pass(from_client, to_broker, edit, number, watching.clone()));
                tokio::spawn(pass(from_broker, to_client, |_| {}, number, watching.clone()));
            }
        });
        Self { url: url.into(), frozen, accepted }
    }
}

async fn pass(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    edit: fn(&mut [u8]),
    number: usize,
    mut frozen: watch::Receiver<usize>,
) -> Option<()> {
    let mut bytes = vec![0; 65_536];
    loop {
        let read = from.read(&mut bytes).await;
        frozen.wait_for(|frozen| *frozen < number).await.ok()?;
        let count = read.ok().filter(|count| *count > 0)?;
        edit(&mut bytes[..count]);
        to.write_all(&bytes[..count]).await.ok()?;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wrong_password_is_named_without_the_secret() {
    let (rig, _) = start().await;
    let backend = rig.connect(&rig.url().replace(":guest@", ":hunter2@"), &[]);
    let problem = until("the problem", async || backend.problem()).await;
    assert!(problem.contains("password is wrong") && !problem.contains("hunter2"), "{problem}");
}

#[tokio::test(flavor = "multi_thread")]
async fn there_can_be_more_subscriptions_than_a_connection_has_channels() {
    let (mut rig, _) = start().await;
    rig.backend = rig.connect(&format!("{}?channel_max=12", rig.url()), &[]);
    let spec = topic_spec(&["durability"], |topic| topic.durability = Some(Durability::Memory));
    let topic = rig.backend.open_topic(&rig.name, spec).await.unwrap();
    let labels: Vec<String> = (0..30).map(|number| number.to_string()).collect();
    let readers = join_all(labels.iter().map(|label| rig.reader(&topic, label))).await;
    publish(&topic, 0..2).await;
    for mut reader in readers {
        let held = reader.expect(0..2).await;
        reader.change([held[0].finish(Disposition::Acked), held[1].dead_letter(1, "500")]).await;
        reader.close().await;
    }
    let other = rig.second_backend();
    for label in &labels {
        rig.feed_spec(label, Start::Earliest).await.lease.unwrap().release().await;
        own(&*other, &rig.subscription(label), "http://127.0.0.1:2").await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn refusals_use_up_no_channels_and_answer_no_later_call() {
    let (rig, _) = start().await;
    let (backend, subscription) = (rig.connect(&format!("{}?channel_max=12", rig.url()), &[]), rig.subscription("a"));
    let (me, missing) = ("http://127.0.0.1:2", TopicSpec { create: false, ..topic_spec(&[], |_| {}) });
    let kept = own(&*backend, &rig.subscription("kept"), me).await;
    let theirs = own(&*rig.backend, &subscription, "http://127.0.0.1:1").await;
    for _ in 0..40 {
        let opened = backend.open_topic(&rig.name, missing.clone()).await;
        assert_eq!(opened.err(), Some(Error::TopicMissing(rig.name.clone())));
        assert!(matches!(backend.coordinator().unwrap().claim(&subscription, me).await, Ok(Claim::Held(_))));
    }
    theirs.release().await;
    own(&*backend, &subscription, me).await;
    publish(&backend.open_topic(&rig.name, topic_spec(&[], |_| {})).await.unwrap(), 0..1).await;
    assert!(kept.is_valid());
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_needs_a_trusted_broker_and_presents_the_client_certificate() {
    let (rig, _) = start().await;
    let [url, ca, cert, key] =
        ["URL", "CA", "CERT", "KEY"].map(|part| std::env::var(format!("AMQP_TLS_{part}")).unwrap());
    let options = [("tls_ca", &*ca), ("tls_cert", &*cert), ("tls_key", &*key)];
    let open = async |options| {
        let backend = rig.connect(&url, options);
        backend.open_topic(&rig.name, topic_spec(&[], |_| {})).await.map(|topic| (backend, topic))
    };
    let untrusted = open(&options[1..]).await.err().unwrap().to_string();
    assert!(untrusted.contains("UnknownIssuer"), "{untrusted}");
    assert!(open(&options[..1]).await.is_err(), "the broker wants a client certificate");
    let (_backend, topic) = open(&options).await.unwrap();
    publish(&topic, 0..3).await;
    rig.reader(&topic, "a").await.expect(0..3).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn an_owner_that_goes_silent_is_succeeded_and_settles_nothing() {
    let (rig, _) = start().await;
    let relay = Relay::start(&rig.url(), |_| {}).await;
    let (silent, subscription) = (rig.connect(&relay.url, &[]), rig.subscription("a"));
    let topic = silent.open_topic(&rig.name, topic_spec(&[], |_| {})).await.unwrap();
    let lease = own(&*silent, &subscription, "http://127.0.0.1:2").await;
    let spec = FeedSpec { lease: Some(lease.clone()), ..FeedSpec::new(subscription, Start::Earliest) };
    let mut stale = Reader::new(topic.attach(spec).await.unwrap());
    publish(&topic, 0..3).await;
    let held = stale.take(2).await;

    relay.frozen.send_replace(usize::MAX);
    let since = Instant::now();
    let succeed = async {
        rig.feed_spec("a", Start::Earliest).await;
        assert!(!lease.is_valid() && since.elapsed() < Duration::from_secs(20));
        rig.reader(&rig.topic().await, "a").await.expect(0..3).await;
    };
    let ((), unconfirmed) = tokio::join!(succeed, topic.append(vec![numbered(3)]));
    assert!(matches!(unconfirmed, Err(Error::Unavailable(_))));
    relay.frozen.send_replace(0);
    let changes = vec![held[0].finish(Disposition::Acked)];
    assert_eq!(stale.exchange(Request { changes, ..Request::default() }).await.err(), Some(Error::Fenced));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_ledger_is_not_taken_for_empty_while_its_queue_cannot_answer() {
    let rig = Rig::alone(&RABBITMQ).await;
    let (topic, mut reader, _) = rig.filled(3).await;
    let held = reader.take(3).await;
    reader.change([held[0].finish(Disposition::Acked), held[1].dead_letter(1, "500")]).await;
    reader.close().await;
    rig.control_broker("stall").await;
    let attached = until("an attachment", async || topic.attach(rig.feed_spec("a", Start::Earliest).await).await.ok());
    let tally = attached.await.initial.status.tally;
    assert_eq!((tally.acked, tally.dead, tally.discarded, tally.lost), (1, 1, 0, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_publishing_connection_that_the_broker_stops_reading_is_replaced() {
    let (rig, _) = start().await;
    let relay = Relay::start(&rig.url(), |_| {}).await;
    // The broker's own heartbeats would go on, so missed ones must not be what ends it.
    let backend = rig.connect(&format!("{}?heartbeat=60", relay.url), &[]);
    let topic = backend.open_topic(&rig.name, topic_spec(&[], |_| {})).await.unwrap();
    publish(&topic, 0..1).await;
    relay.frozen.send_replace(*relay.accepted.borrow());
    until("a confirmed publish", async || topic.append(vec![numbered(1)]).await.ok()).await;
    rig.reader(&rig.topic().await, "a").await.expect(0..2).await;
}
