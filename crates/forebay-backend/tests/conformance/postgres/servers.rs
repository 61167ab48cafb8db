//! Several servers on one database: order, poolers, connections, clocks and fencing.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use forebay_backend::postgres::Postgres;
use forebay_backend::{Backend, Claim, Error, FeedSpec, Lease, PassOver, Result, clock};
use forebay_core::feed::{Reads, Request, Route};
use forebay_core::ledger::Disposition;
use forebay_core::settings::BackendSettings;
use futures_util::future::join_all;

use super::setup::{FIRST, SECOND, Schema, attach, connect, feed_spec, open};
use crate::reader::{Reader, numbers};
use crate::rig::{append, numbered, own, publish, until, variable};

async fn claim(backend: &Postgres, subscription: &str, me: &str) -> Claim {
    backend.coordinator().unwrap().claim(subscription, me).await.unwrap()
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn publishes_through_several_servers_are_all_read_and_each_keeps_its_order() {
    let schema = Schema::new().await;
    let topics = join_all([(); 3].map(async |()| open(&schema.backend(), "t").await)).await;
    let mut reader = attach(&topics[2], "s").await;
    let producer = async |index: u64| {
        for next in index * 100..index * 100 + 25 {
            publish(&topics[index as usize % 2], next..next + 1).await;
        }
    };
    let (_, held) = tokio::join!(join_all((0..8).map(producer)), reader.take(200));
    for index in 0..8 {
        let own = numbers(&held).into_iter().filter(|number| number / 100 == index);
        assert_eq!(Vec::from_iter(own), Vec::from_iter(index * 100..index * 100 + 25));
    }
}

#[tokio::test]
async fn a_commit_that_comes_late_is_seen_and_holds_up_no_other_meanwhile() {
    let schema = Schema::new().await;
    let (here, there) = (schema.backend(), schema.backend());
    let (slow, mut reader) = (open(&here, "slow").await, attach(&open(&here, "quick").await, "s").await);
    let late = schema.session().await;
    let change = r#"head = head || '{"version": 99, "partitions": 9}', changed_by = pg_current_xact_id()"#;
    late.run(&format!("BEGIN; UPDATE topics SET {change} WHERE name = 'slow'")).await;
    publish(&open(&there, "quick").await, 0..1).await;
    reader.take(1).await;
    late.run("COMMIT").await;
    until("the late commit", async || (slow.state().partitions == 9).then_some(())).await;
}

#[tokio::test]
async fn behind_a_transaction_pooler_there_is_one_owner_and_events_reach_it() {
    let schema = Schema::new().await;
    let url = format!("{}?schema={}", variable("POSTGRES_POOLED_URL"), schema.name);
    let (one, other) = (connect(&url), connect(&url));
    let claims = tokio::join!(claim(&one, "s", FIRST), claim(&other, "s", SECOND));
    let (lease, owner, publisher) = match claims {
        (Claim::Owned(lease), Claim::Held(_)) => (lease, one, other),
        (Claim::Held(_), Claim::Owned(lease)) => (lease, other, one),
        _ => panic!("not exactly one owner"),
    };
    let spec = FeedSpec { lease: Some(lease), ..feed_spec("s") };
    let mut reader = Reader::new(open(&owner, "t").await.attach(spec).await.unwrap());
    let topic = open(&publisher, "t").await;
    for next in 0..10 {
        publish(&topic, next..next + 1).await;
        let mut held = reader.expect([next]).await;
        reader.change([held[0].fail(1, "500")]).await;
        reader.ack(&held).await;
    }
    assert_eq!(reader.status.tally.acked, 10);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_pool_of_three_serves_any_number_of_subscriptions_and_idle_ones_write_nothing() {
    let schema = Schema::new().await;
    let backend = connect(&format!("{}&pool_size=3&application_name={}", schema.url, schema.name));
    let (topic, names) = (open(&backend, "t").await, Vec::from_iter((0..100).map(|index| format!("s{index}"))));
    publish(&topic, 0..2).await;
    let consume = async |name: &String| {
        let lease = own(&backend, name, FIRST).await;
        let spec = FeedSpec { lease: Some(lease.clone()), ..feed_spec(name) };
        let mut reader = Reader::new(topic.attach(spec).await.unwrap());
        let held = reader.expect(0..2).await;
        reader.ack(&held).await;
        lease
    };
    let mut leases = Vec::new();
    for some in names.chunks(10) {
        leases.extend(join_all(some.iter().map(consume)).await);
    }
    let connections = format!("SELECT count(*) FROM pg_stat_activity WHERE application_name = '{}'", schema.name);
    assert!((1..=3).contains(&schema.sql.value::<i64>(&connections).await));

    // Neither keeping these leases nor asking for them runs a statement for each.
    let other = schema.backend();
    schema.sql.run("BEGIN; LOCK leases, feeds IN EXCLUSIVE MODE").await;
    for name in &names {
        assert!(matches!(claim(&other, name, SECOND).await, Claim::Held(Some(url)) if url == FIRST));
    }
    let renewal =
        async || schema.sql.value::<i64>(&format!("SELECT renewed_at FROM holders WHERE url = '{FIRST}'")).await;
    let before = renewal().await;
    until("a renewal", async || (renewal().await > before).then_some(())).await;
    assert!(leases.iter().all(|lease| lease.is_valid()));
}

#[tokio::test]
async fn routed_feeds_attach_without_a_write_and_share_a_commit_that_no_locked_row_holds_up() {
    let schema = Schema::new().await;
    let topic = open(&schema.backend(), "t").await;
    let specs = Vec::from_iter((0..20).map(|index| FeedSpec { is_routed: true, ..feed_spec(&format!("s{index}")) }));
    join_all(specs.iter().map(async |spec| topic.create_subscription(spec.clone()).await.unwrap())).await;
    assert_eq!(schema.sql.value::<i64>("SELECT count(DISTINCT xmin::text) FROM feeds").await, 1);
    publish(&topic, 0..3).await;
    let lock = schema.session().await;
    lock.run("BEGIN; LOCK feeds IN EXCLUSIVE MODE").await;
    let mut readers =
        join_all(specs.into_iter().map(async |spec| Reader::new(topic.attach(spec).await.unwrap()))).await;

    lock.run("COMMIT; BEGIN; SELECT FROM feeds WHERE subscription = 's0' FOR UPDATE").await;
    let commits = join_all(readers.iter_mut().map(async |reader| {
        let route = Route { through: reader.extent.borrow().end, must_store: true, ..Route::default() };
        reader.read(Reads { route: Some(route.into()), ..Reads::default() }).await
    }));
    let moved =
        async |what: &str| schema.sql.value::<i64>(&format!("SELECT count({what}) FROM feeds WHERE floor = 4")).await;
    let release = async {
        until("the others to commit", async || (moved("*").await == 19).then_some(())).await;
        assert_eq!(moved("DISTINCT xmin::text").await, 1);
        lock.run("COMMIT").await;
    };
    tokio::join!(commits, release);
    assert_eq!(moved("*").await, 20);
}

#[tokio::test]
async fn a_delay_keeps_its_length_and_a_lease_its_term_when_the_clocks_differ() {
    const HOUR: Duration = Duration::from_secs(3600);
    let schema = Schema::new().await;
    schema.backend().check().await.unwrap();
    let behind = "SELECT pg_catalog.clock_timestamp() - interval '1 day'";
    schema
        .sql
        .run(&format!("CREATE FUNCTION clock_timestamp() RETURNS timestamptz LANGUAGE sql AS $${behind}$$"))
        .await;
    let url = format!("{}&options=-c%20search_path%3D{},pg_catalog", schema.url, schema.name);
    let (one, other) = (connect(&url), connect(&url));

    let lease = own(&one, "s", FIRST).await;
    assert!(matches!(claim(&other, "s", SECOND).await, Claim::Held(_)) && lease.is_valid());
    append(&open(&one, "t").await, [numbered(0).with_delay(HOUR)]).await;
    let topic = open(&other, "t").await;
    let mut reader = attach(&topic, "s").await;
    assert_eq!(reader.extent.borrow().last_delayed, 1);
    let held = reader.take(1).await.remove(0);
    assert!(clock::now().since(held.event.published_at) > 23 * HOUR);
    assert!(held.row.timer && held.row.since.since(clock::steady()).abs_diff(HOUR) < HOUR / 30);
}

/// Of a server whose own clock stood still.
struct Deluded(u64);

#[async_trait]
impl Lease for Deluded {
    fn is_valid(&self) -> bool {
        true
    }

    fn epoch(&self) -> u64 {
        self.0
    }

    fn control(&self) -> Option<String> {
        None
    }

    async fn save_control(&self, _: Option<String>) -> Result<()> {
        Ok(())
    }

    async fn release(&self) {}
}

#[tokio::test]
async fn an_owner_that_still_trusts_its_lease_is_fenced_by_its_epoch() {
    let schema = Schema::new().await;
    let (one, other) = (schema.backend(), schema.backend());
    let (topic, lease) = (open(&one, "t").await, own(&one, "s", FIRST).await);
    let spec = FeedSpec { lease: Some(Arc::new(Deluded(lease.epoch()))), ..feed_spec("s") };
    publish(&topic, 0..1).await;
    let mut stale = Reader::new(topic.attach(spec.clone()).await.unwrap());
    let changes = vec![stale.take(1).await[0].finish(Disposition::Acked)];
    let mut routed = Reader::new(topic.attach(FeedSpec { is_routed: true, ..spec.clone() }).await.unwrap());
    let through = stale.status.cursor;

    schema.sql.run("UPDATE holders SET renewed_at = 0").await;
    let heir = own(&other, "s", SECOND).await;
    assert_eq!(stale.exchange(Request { changes, ..Request::default() }).await.err(), Some(Error::Fenced));
    assert_eq!(topic.attach(spec.clone()).await.err(), Some(Error::Fenced));
    assert_eq!(topic.attach(FeedSpec { is_routed: true, ..spec.clone() }).await.err(), Some(Error::Fenced));
    let reads =
        Reads { route: Some(Route { through, must_store: true, ..Route::default() }.into()), ..Reads::default() };
    assert_eq!(routed.exchange(Request { reads, ..Request::default() }).await.err(), Some(Error::Fenced));
    let passing = PassOver { subscription: "s".into(), lease: spec.lease.clone(), from: 1, to: through };
    topic.pass_over(vec![passing]).await.unwrap();
    assert_eq!(topic.delete_subscription(spec.clone()).await, Err(Error::Fenced));
    until("the old owner to find out", async || (!lease.is_valid()).then_some(())).await;
    let spec = FeedSpec { lease: Some(heir), ..spec };
    Reader::new(open(&other, "t").await.attach(spec).await.unwrap()).expect([0]).await;
}

#[tokio::test]
async fn a_restarted_server_takes_back_its_leases_and_a_twin_does_not() {
    let schema = Schema::new().await;
    let start = |server_id| Postgres::connect(&BackendSettings::from_url(&schema.url).unwrap(), server_id).unwrap();
    start("").check().await.unwrap();
    // Earlier runs, whose term is far from over: by their server's id, by its URL, and another server's.
    let earlier = format!(
        "INSERT INTO holders (id, renewed_at, process, server_id, url)
        SELECT id, (extract(epoch FROM now()) + ahead) * 1e6, 0, server_id, url FROM (VALUES
            (1, 3600, 'me', 'http://old'), (2, -2, '', '{FIRST}'), (3, 3600, 'twin', '{FIRST}')) run(id, ahead, server_id, url);
        INSERT INTO leases (subscription, holder, epoch, token) SELECT 's' || id, id, 1, 0 FROM holders"
    );
    schema.sql.run(&earlier).await;
    let restarted = start("me");
    for (name, is_taken) in [("s1", true), ("s2", true), ("s3", false)] {
        assert_eq!(matches!(claim(&restarted, name, FIRST).await, Claim::Owned(_)), is_taken, "{name}");
    }

    let _lease = own(&restarted, "kept", FIRST).await;
    restarted.close().await;
    assert!(matches!(claim(&start("other"), "kept", SECOND).await, Claim::Owned(_)));
}
