//! Reaching the cluster, agreeing through it, and losing a part of it.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use forebay_backend::{Backend, BrokerSpec, Claim, Error, FeedSpec};
use forebay_core::capability::BackendKind;
use forebay_core::feed::Request;
use forebay_core::ledger::Disposition;
use forebay_core::settings::{BackendSettings, Secret, Start};
use futures_util::future::join_all;
use parking_lot::Mutex;

use super::native::{Native, change_acl};
use crate::reader::{Reader, numbers};
use crate::rig::{KAFKA, Rig, kafka_user, numbered, own, publish, topic_spec, until, variable};

async fn round_trip(rig: &Rig, backend: &dyn Backend) {
    let spec = topic_spec(&["partitions"], |it| it.partitions = 1);
    // A new broker's first handshake can outlast a request.
    let topic = until("the topic to open", async || backend.open_topic(&rig.name, spec.clone()).await.ok()).await;
    let lease = Some(own(backend, &rig.name, "http://127.0.0.1:1").await);
    let spec = FeedSpec { lease, ..FeedSpec::new(&rig.name, Start::Earliest) };
    let mut reader = Reader::new(topic.attach(spec).await.unwrap());
    publish(&topic, 0..3).await;
    let held = reader.expect(0..3).await;
    reader.ack(&held).await;
    until("no problem", async || backend.problem().is_none().then_some(())).await;
}

async fn problem_naming(backend: &dyn Backend, cause: &str) -> String {
    until(cause, async || backend.problem().filter(|problem| problem.contains(cause))).await
}

#[tokio::test(flavor = "multi_thread")]
async fn sasl_logs_in_and_a_wrong_password_is_named_but_not_shown() {
    let rig = Rig::new(&KAFKA).await;
    let scram = [("sasl.mechanism", "SCRAM-SHA-512")];
    for (mechanism, refusal) in [(&[][..], "Invalid username or password"), (&scram, "invalid credentials")] {
        let with = |password| {
            let options =
                [("security.protocol", "sasl_plaintext"), ("sasl.username", "forebay"), ("sasl.password", password)];
            rig.connect(&variable("KAFKA_SASL_URL"), &[&options, mechanism].concat())
        };
        round_trip(&rig, &*with("forebay-secret")).await;
        assert!(!problem_naming(&*with("hunter2"), refusal).await.contains("hunter2"));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_password_reaches_the_clients_that_run_and_those_made_later() {
    let rig = Rig::new(&KAFKA).await;
    let options = [("security.protocol", "sasl_plaintext"), ("sasl.username", "forebay"), ("sasl.password", "hunter2")];
    let backend = rig.connect(&variable("KAFKA_SASL_URL"), &options);
    problem_naming(&*backend, "Invalid username or password").await;
    // The producers, the admin client and the consumers that ask questions run by now. Those that read come later.
    backend.set_password(&Secret::new("forebay-secret"));
    round_trip(&rig, &*backend).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn tls_works_and_an_untrusted_certificate_is_named() {
    let (rig, url, tls) = (Rig::new(&KAFKA).await, variable("KAFKA_TLS_URL"), ("security.protocol", "ssl"));
    round_trip(&rig, &*rig.connect(&url, &[tls, ("ssl.ca.location", &variable("KAFKA_TLS_CA"))])).await;
    problem_naming(&*rig.connect(&url, &[tls]), "certificate verify failed").await;
}

#[tokio::test]
async fn an_option_that_is_unknown_wrong_ignored_or_ours_is_refused_by_name() {
    for key in ["no.such.option", "linger.ms", "sasl.password", "enable.idempotence", "topic.acks"] {
        let mut settings = BackendSettings::new(BackendKind::Kafka, Secret::new(variable("KAFKA_URL")));
        settings.options.insert(key.into(), Secret::new("hunter2"));
        let refusal = forebay_backend::connect(BrokerSpec {
            name: "b".into(),
            settings,
            scratch: "unused".into(),
            server_id: "one".into(),
        })
        .err();
        let is_named = |why: &str| why.contains(key) && !why.contains("hunter2");
        assert!(matches!(&refusal, Some(Error::Invalid(why)) if is_named(why)), "{refusal:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn of_servers_that_claim_at_once_exactly_one_wins() {
    let rig = Rig::new(&KAFKA).await;
    let servers = [rig.second_backend(), rig.second_backend(), rig.second_backend()];
    for round in 0..20 {
        let name = rig.subscription(&round.to_string());
        let claims = servers.iter().map(|server| server.coordinator().unwrap().claim(&name, "http://127.0.0.1:1"));
        let claims = join_all(claims).await;
        assert_eq!(claims.iter().filter(|claim| matches!(claim.as_ref().unwrap(), Claim::Owned(_))).count(), 1);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_restarted_server_takes_its_own_lease_back_at_once_and_no_other_server_can() {
    let rig = Rig::new(&KAFKA).await;
    let start = || {
        let settings = BackendSettings::new(BackendKind::Kafka, Secret::new(rig.url()));
        let (scratch, server_id) = (rig.folder.path().into(), rig.name.clone());
        forebay_backend::connect(BrokerSpec { name: "b".into(), settings, scratch, server_id }).unwrap()
    };
    let claim = async |server: &dyn Backend| server.coordinator().unwrap().claim(&rig.name, "http://127.0.0.1:1").await;
    // The first run goes on renewing, so its lease cannot simply have run out.
    let (first_run, second_run) = (start(), start());
    let old = own(&*first_run, &rig.name, "http://127.0.0.1:1").await;
    old.save_control(Some("paused".into())).await.unwrap();
    assert!(matches!(claim(&*rig.backend).await, Ok(Claim::Held(_))));
    assert!(matches!(claim(&*first_run).await, Ok(Claim::Held(_))), "a run does not take a lease from itself");

    let Ok(Claim::Owned(new)) = claim(&*second_run).await else { panic!("the lease was not taken back") };
    assert!(old.is_valid() && new.epoch() > old.epoch());
    assert_eq!(new.control().as_deref(), Some("paused"));
    first_run.close().await;
    assert!(matches!(claim(&*rig.backend).await, Ok(Claim::Held(_))));
}

#[tokio::test(flavor = "multi_thread")]
async fn each_right_that_is_missing_on_the_owners_is_named_and_works_once_it_is_given() {
    let rig = Rig::new(&KAFKA).await;
    own(&*rig.backend, &rig.subscription("first"), "http://127.0.0.1:1").await;
    let guest = rig.connect(&variable("KAFKA_SASL_URL"), &kafka_user("guest"));
    let steps = [
        ("describe forebay.owners: TopicAuthorizationFailed", "forebay.owners", "Describe"),
        // Only who may write to some topic gets a producer's id.
        ("write to forebay.owners: ClusterAuthorizationFailed", rig.name.as_str(), "Write"),
        ("write to forebay.owners: TopicAuthorizationFailed", "forebay.owners", "Write"),
        ("read forebay.owners: TopicAuthorizationFailed", "forebay.owners", "Read"),
    ];
    for (words, topic, right) in steps {
        until(words, async || {
            let refusal = guest.coordinator().unwrap().claim(&rig.name, "http://127.0.0.1:1").await.err().unwrap();
            refusal.to_string().contains(words).then_some(())
        })
        .await;
        change_acl(["allow", "guest", "topic", topic, right]).await;
    }
    own(&*guest, &rig.name, "http://127.0.0.1:1").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_superseded_feed_that_still_writes_changes_nothing() {
    let rig = Rig::new(&KAFKA).await;
    // It keeps its lease, as if it had checked that just before a long pause.
    let (topic, mut stale, _) = rig.filled(4).await;
    let stale_held = stale.take(4).await;
    let mut heir = rig.reader(&topic, "a").await;
    let held = heir.take(1).await;
    heir.ack(&held).await;
    stale.ack(&stale_held).await;
    drop((stale, heir));

    let mut reader = rig.reader(&topic, "a").await;
    reader.expect(1..4).await;
    assert_eq!(reader.status.tally.acked, 1);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs three nodes: run scripts/kafka-failover"]
async fn losing_each_of_three_nodes_under_load_loses_nothing_confirmed() {
    let rig = Rig::alone(&KAFKA).await;
    let topic = rig.backend.open_topic(&rig.name, topic_spec(&[], |_| {})).await.unwrap();
    assert_eq!(Native::new(&rig).setting("min.insync.replicas").await, "2", "the cluster must have three nodes");
    let (confirmed, received) = (Mutex::new(BTreeSet::new()), Mutex::new(BTreeSet::new()));
    let (publishing, consuming) = (AtomicBool::new(true), AtomicBool::new(true));
    let pause = || tokio::time::sleep(Duration::from_millis(10));
    let producer = async {
        for first in (0..).step_by(50).take_while(|_| publishing.load(Relaxed)) {
            match topic.append((first..first + 50).map(numbered).collect()).await {
                Ok(_) => confirmed.lock().extend(first..first + 50),
                Err(error) => assert!(matches!(error, Error::Unavailable(_)), "{error:?}"),
            }
            pause().await;
        }
    };
    let consumer = async {
        let mut repeats = 0;
        while consuming.load(Relaxed) {
            let Ok(mut reader) = topic.attach(rig.feed_spec("a", Start::Earliest).await).await.map(Reader::new) else {
                pause().await;
                continue;
            };
            while consuming.load(Relaxed)
                && let Ok(held) = reader.take_some(1000).await
            {
                repeats += numbers(&held).into_iter().filter(|number| !received.lock().insert(*number)).count();
                let changes = held.iter().map(|held| held.finish(Disposition::Acked)).collect();
                if reader.exchange(Request { changes, ..Request::default() }).await.is_err() {
                    break;
                }
                pause().await;
            }
        }
        repeats
    };
    let operator = async {
        let more_received = async || {
            let goal = received.lock().len() + 1000;
            until("events to flow", async || (received.lock().len() >= goal).then_some(())).await;
        };
        for node in ["kafka-1", "kafka-2", "kafka-3"] {
            for action in ["kill", "start"] {
                more_received().await;
                let mut control = tokio::process::Command::new(variable("BROKER_CONTROL"));
                assert!(control.args([action, node]).status().await.unwrap().success());
            }
            let native = Native::new(&rig);
            until("the node to catch up", async || native.is_fully_replicated().then_some(())).await;
        }
        publishing.store(false, Relaxed);
        until("every confirmed event", async || confirmed.lock().is_subset(&received.lock()).then_some(())).await;
        consuming.store(false, Relaxed);
    };
    let ((), repeats, ()) = tokio::join!(producer, consumer, operator);
    let tally = rig.reader(&topic, "a").await.status.tally;
    assert_eq!((tally.acked, tally.lost), (received.lock().len() as u64, 0));
    println!("{} confirmed, {} received, {repeats} repeated", confirmed.lock().len(), tally.acked);
}
