//! Servers with settings of their own: log-in, TLS, durability and a limit on memory.

use std::process::Stdio;
use std::sync::Arc;

use forebay_backend::{Backend, Claim, Error, FeedSpec, Topic};
use forebay_core::event::NewEvent;
use forebay_core::settings::{Durability, Start};
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};

use super::client::Client;
use crate::reader::Reader;
use crate::rig::{REDIS, Rig, numbered, publish, topic_spec, until, variable};

pub struct Server {
    _process: Child,
    pub address: String,
}

/// Starts a server whose configuration is `lines`, with `PORT` for a free port.
pub async fn start(folder: &TempDir, lines: &str) -> Server {
    start_with(folder, lines, &[]).await
}

async fn start_with(folder: &TempDir, lines: &str, flags: &[&str]) -> Server {
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let config = folder.path().join("redis.conf");
    let lines = lines.replace("PORT", &address.port().to_string());
    std::fs::write(&config, format!("bind 127.0.0.1\nsave \"\"\n{lines}\n")).unwrap();
    let mut command = Command::new("redis-server");
    command.arg(config).args(flags).current_dir(folder).stdout(Stdio::null()).kill_on_drop(true);
    let process = command.spawn().expect("redis-server must be on PATH");
    until("Redis to listen", async || TcpStream::connect(address).await.ok()).await;
    Server { _process: process, address: address.to_string() }
}

async fn attach(backend: &Arc<dyn Backend>, topic: &Arc<dyn Topic>) -> Reader {
    let Claim::Owned(lease) = backend.coordinator().unwrap().claim("s", "http://127.0.0.1:1").await.unwrap() else {
        panic!("the subscription is taken")
    };
    let spec = FeedSpec { lease: Some(lease), ..FeedSpec::new("s", Start::Earliest) };
    Reader::new(topic.attach(spec).await.unwrap())
}

async fn round_trip(backend: Arc<dyn Backend>) {
    let topic = backend.open_topic("orders", topic_spec(&[], |_| {})).await.unwrap();
    let mut reader = attach(&backend, &topic).await;
    publish(&topic, 0..2).await;
    let mut held = reader.expect(0..2).await;
    reader.change([held[0].fail(1, "500"), held[1].dead_letter(1, "500")]).await;
    assert_eq!(reader.redrive(None).await, 1);
    topic.append(vec![numbered(2).with_idempotency_key("k")]).await.unwrap();
    reader.expect_waiting(2).await;
    backend.coordinator().unwrap().announce("http://127.0.0.1:1", &[]).await.unwrap();
    reader.feed.seek(forebay_core::feed::SeekTo::Earliest).await.unwrap();
    assert_eq!(backend.problem(), None);
}

async fn problem(backend: Arc<dyn Backend>) -> String {
    let refusal = backend.open_topic("orders", topic_spec(&[], |_| {})).await.err();
    assert!(matches!(refusal, Some(Error::Unavailable(_))), "{refusal:?}");
    until("a problem", async || backend.problem()).await
}

#[tokio::test]
async fn an_acl_user_logs_in_and_each_refusal_names_its_cause() {
    let rig = Rig::new(&REDIS).await;
    let users = "user default on >other ~* +@all\nuser reader on >p@ss/word ~* +@read +@connection\n\
                 user forebay on >p@ss/word ~orders* ~forebay:* +@read +@write +@scripting +@transaction \
                 +@connection +time +config|get";
    let Server { address, _process } = start(&rig.folder, &format!("port PORT\n{users}")).await;
    round_trip(rig.connect(&format!("redis://forebay:p%40ss%2Fword@{address}/2"), &[])).await;
    let url = format!("redis://{address}");
    round_trip(rig.connect(&url, &[("username", "forebay"), ("password", "p@ss/word")])).await;

    let wrong = problem(rig.connect(&format!("redis://forebay:hunter2@{address}"), &[])).await;
    assert_eq!(wrong, format!("Redis at {address} refused the user name or password"));
    assert_eq!(problem(rig.connect(&url, &[])).await, format!("Redis at {address} wants a password"));
    let forbidden = problem(rig.connect(&url, &[("username", "reader"), ("password", "p@ss/word")])).await;
    assert!(forbidden.contains("ACL") && forbidden.contains("evalsha"), "{forbidden}");
}

#[tokio::test]
async fn the_least_rights_reach_another_database_and_a_missing_one_stops_an_attachment_by_name() {
    let rig = Rig::new(&REDIS).await;
    let user = format!("user forebay on >p ~orders ~forebay:* {}", variable("REDIS_LEAST_COMMANDS"));
    let server = start(&rig.folder, &format!("port PORT\n{user}")).await;
    round_trip(rig.connect(&format!("redis://forebay:p@{}/2", server.address), &[])).await;

    let backend = rig.connect(&format!("redis://forebay:p@{}", server.address), &[]);
    let other_key = backend.open_topic("refunds", topic_spec(&[], |_| {})).await.err().unwrap();
    let topic = backend.open_topic("orders", topic_spec(&[], |_| {})).await.unwrap();
    let client = Client::connect(&format!("redis://{}", server.address)).await.unwrap();
    client.tell("ACL SETUSER forebay -xgroup|create").await;
    let spec = FeedSpec::new("s", Start::Earliest);
    let command = topic.attach(spec.clone()).await.err().unwrap();
    for (refusal, reason) in [(other_key, "key"), (command, "command")] {
        let why = refusal.to_string();
        assert!(why.starts_with("the ACL of Redis") && why.contains(reason) && !why.contains("user_script"), "{why}");
    }
    client.tell("ACL SETUSER forebay +xgroup|create").await;
    publish(&topic, 0..1).await;
    Reader::new(topic.attach(spec).await.unwrap()).expect([0]).await;
}

#[tokio::test]
async fn a_sentinel_a_cluster_and_a_replica_are_refused_by_name() {
    let rig = Rig::new(&REDIS).await;
    let cases: [(&str, &[&str], &str); 3] = [
        ("", &["--sentinel"], "is a Sentinel"),
        ("cluster-enabled yes\ncluster-port BUS", &[], "is a Redis Cluster"),
        ("replicaof 127.0.0.1 PORT", &[], "is a read-only replica"),
    ];
    for (lines, flags, reason) in cases {
        let bus = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
        // A Sentinel rewrites its configuration, so each server has a folder of its own.
        let folder = TempDir::new().unwrap();
        let server = start_with(&folder, &format!("port PORT\n{}", lines.replace("BUS", &bus)), flags).await;
        for database in [0, 1] {
            let problem = problem(rig.connect(&format!("redis://{}/{database}", server.address), &[])).await;
            assert!(problem.contains(reason), "{problem}");
        }
    }
}

#[tokio::test]
async fn every_policy_that_evicts_is_a_hazard_and_fails_disk_durability() {
    let rig = Rig::new(&REDIS).await;
    let lines = "port PORT\nappendonly yes\nappendfsync always\nmaxmemory 1gb\nuser hosted on >p ~* +@all -config";
    let server = start(&rig.folder, lines).await;
    let url = format!("redis://{}", server.address);
    let client = Client::connect(&url).await.unwrap();
    let on_disk = || topic_spec(&["durability"], |topic| topic.durability = Some(Durability::Disk));
    let evicting = [
        "volatile-lru",
        "volatile-lfu",
        "volatile-random",
        "volatile-ttl",
        "allkeys-lru",
        "allkeys-lfu",
        "allkeys-random",
    ];
    for policy in evicting {
        client.tell(format!("CONFIG SET maxmemory-policy {policy}")).await;
        let backends = [rig.connect(&url, &[]), rig.connect(&url, &[("username", "hosted"), ("password", "p")])];
        let refusal = backends[0].open_topic("orders", on_disk()).await.unwrap().append(vec![numbered(0)]).await;
        assert!(matches!(&refusal, Err(Error::Unavailable(why)) if why.contains(policy)), "{refusal:?}");
        for backend in backends {
            let hazard = until("the hazard", async || backend.hazard()).await;
            assert!(hazard.why.contains(policy), "{hazard:?}");
            backend.close().await;
        }
    }
    for harmless in ["maxmemory-policy noeviction", "maxmemory 0 maxmemory-policy volatile-lru"] {
        client.tell(format!("CONFIG SET {harmless}")).await;
        let backend = rig.connect(&url, &[]);
        publish(&backend.open_topic("orders", on_disk()).await.unwrap(), 0..1).await;
        assert_eq!(backend.hazard(), None);
    }
}

#[tokio::test]
async fn tls_needs_a_trusted_server_and_presents_the_clients_certificate() {
    let rig = Rig::new(&REDIS).await;
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let write = |name: &str, pem: String| {
        let path = rig.folder.path().join(name);
        std::fs::write(&path, pem).unwrap();
        path.to_str().unwrap().to_owned()
    };
    let (cert, key) = (write("cert.pem", made.cert.pem()), write("key.pem", made.signing_key.serialize_pem()));
    let lines = format!("port 0\ntls-port PORT\ntls-cert-file {cert}\ntls-key-file {key}\ntls-ca-cert-file {cert}");
    let server = start(&rig.folder, &lines).await;
    let url = format!("rediss://{}", server.address);
    round_trip(rig.connect(&url, &[("tls_ca", &cert), ("tls_cert", &cert), ("tls_key", &key)])).await;

    let untrusted = problem(rig.connect(&url, &[("tls_cert", &cert), ("tls_key", &key)])).await;
    assert!(untrusted.contains("certificate"), "{untrusted}");
    problem(rig.connect(&url, &[("tls_ca", &cert)])).await;
}

#[tokio::test]
async fn disk_durability_is_refused_until_the_server_gives_it() {
    let rig = Rig::new(&REDIS).await;
    let server = start(&rig.folder, "port PORT").await;
    let url = format!("redis://{}", server.address);
    let (backend, client) = (rig.connect(&url, &[]), Client::connect(&url).await.unwrap());
    let on_disk = topic_spec(&["durability"], |topic| topic.durability = Some(Durability::Disk));
    let topic = backend.open_topic("orders", on_disk).await.unwrap();
    let refused_for = async |cause: &str| {
        until(cause, async || topic.state().drift.iter().any(|drift| drift.theirs.contains(cause)).then_some(())).await;
        let refusal = topic.append(vec![numbered(0)]).await;
        assert!(matches!(&refusal, Err(Error::Unavailable(why)) if why.contains(cause)), "{refusal:?}");
    };
    refused_for("appendonly no").await;
    publish(&backend.open_topic("unstated", topic_spec(&[], |_| {})).await.unwrap(), 0..1).await;
    client.tell("CONFIG SET appendonly yes").await;
    refused_for("appendfsync everysec").await;
    client.tell("CONFIG SET maxmemory 1gb maxmemory-policy allkeys-lru appendfsync always").await;
    refused_for("allkeys-lru").await;
    client.tell("ACL SETUSER default -config|get").await;
    refused_for("refuses CONFIG GET").await;
    client.tell("CONFIG SET maxmemory-policy noeviction").await;
    client.tell("ACL SETUSER default +config|get").await;
    until("the drift to clear", async || topic.state().drift.is_empty().then_some(())).await;
    publish(&topic, 0..1).await;
    client.expect_length("orders", 1).await;
}

#[tokio::test]
async fn a_full_server_refuses_publishes_whole_and_delivery_goes_on() {
    let rig = Rig::new(&REDIS).await;
    let server = start(&rig.folder, "port PORT").await;
    let url = format!("redis://{}", server.address);
    let (backend, client) = (rig.connect(&url, &[]), Client::connect(&url).await.unwrap());
    let topic = backend.open_topic("orders", topic_spec(&[], |_| {})).await.unwrap();
    publish(&topic, 0..3).await;
    client.tell("CONFIG SET maxmemory 1").await;
    let once = NewEvent::new("x").with_idempotency_key("k");
    for batch in [vec![numbered(3)], vec![numbered(3), numbered(4)], vec![numbered(3), once]] {
        let refusal = topic.append(batch).await;
        assert!(matches!(refusal, Err(Error::Full(_))), "{refusal:?}");
    }
    let mut reader = attach(&backend, &topic).await;
    let held = reader.expect(0..3).await;
    reader.ack(&held).await;
    assert_eq!((reader.status.tally.acked, backend.problem()), (3, None));
}

#[tokio::test]
async fn idle_subscriptions_cost_no_commands_of_their_own() {
    let rig = Rig::new(&REDIS).await;
    let server = start(&rig.folder, "port PORT").await;
    let url = format!("redis://{}", server.address);
    let (backend, client) = (rig.connect(&url, &[]), Client::connect(&url).await.unwrap());
    let topic = backend.open_topic("orders", topic_spec(&[], |_| {})).await.unwrap();
    let mut readers = Vec::new();
    for index in 0..50 {
        let spec = FeedSpec::new(format!("s{index}"), Start::Earliest);
        readers.push(Reader::new(topic.attach(spec).await.unwrap()));
    }
    publish(&topic, 0..1).await;
    for reader in &mut readers {
        reader.expect([0]).await;
    }
    client.tell("CONFIG RESETSTAT").await;
    client.await_survey("orders").await;
    for reader in &mut readers {
        assert!(reader.take_some(10).await.unwrap().is_empty());
    }
    let commands: String = client.ask("INFO commandstats").await;
    assert!(commands.contains("cmdstat_xread:") && !commands.contains("cmdstat_xpending"), "{commands}");
    assert!(client.ask::<String>("CLIENT LIST").await.lines().count() <= 5);
}
