//! A schema or a server for one test, and a plain session beside Forebay's.

use std::sync::Arc;

use forebay_backend::{Backend, FeedSpec, Topic, postgres::Postgres};
use forebay_core::settings::{BackendSettings, Start, TopicSettings};
use tokio::process::Command;
use tokio_postgres::types::FromSqlOwned;
use tokio_postgres::{Client, NoTls};

use crate::reader::Reader;
use crate::rig::{POSTGRES, Rig, topic_spec, until, variable};

pub const FIRST: &str = "http://127.0.0.1:1";
pub const SECOND: &str = "http://127.0.0.1:2";

/// A schema of its own on the shared server.
pub struct Schema {
    pub name: String,
    pub url: String,
    pub sql: Session,
    _rig: Rig,
}

impl Schema {
    pub async fn new() -> Self {
        let rig = Rig::new(&POSTGRES).await;
        let (name, sql) = (rig.name.clone(), Session::open(&rig.url()).await);
        sql.run(&format!("SET search_path = {name}")).await;
        Self { url: format!("{}?schema={name}", rig.url()), name, sql, _rig: rig }
    }

    pub fn backend(&self) -> Postgres {
        connect(&self.url)
    }

    pub async fn session(&self) -> Session {
        let session = Session::open(&variable("POSTGRES_URL")).await;
        session.run(&format!("SET search_path = {}", self.name)).await;
        session
    }

    /// The shared server's URL for another role.
    pub fn url_as(&self, login: &str) -> String {
        self.url.replace("postgres@", &format!("{login}@"))
    }
}

pub struct Session(Client);

impl Session {
    pub async fn open(url: &str) -> Self {
        let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
        tokio::spawn(connection);
        Self(client)
    }

    pub async fn run(&self, sql: &str) {
        self.0.batch_execute(sql).await.unwrap();
    }

    pub async fn value<T: FromSqlOwned>(&self, sql: &str) -> T {
        self.0.query_typed_one(sql, &[]).await.unwrap().get(0)
    }

    pub async fn set_for_server(&self, setting: &str) {
        self.run(&format!("ALTER SYSTEM SET {setting}")).await;
        self.run("SELECT pg_reload_conf()").await;
    }
}

/// A server that one test may do anything to.
pub struct Server {
    pub name: String,
    pub url: String,
}

impl Server {
    pub async fn add(arguments: &[&str]) -> Self {
        let printed = output(Command::new(variable("BROKER_CONTROL")).arg("add").args(arguments)).await;
        let (name, url) = printed.trim().split_once(' ').unwrap();
        Self { name: name.into(), url: url.into() }
    }

    pub async fn control(&self, action: &str) {
        output(Command::new(variable("BROKER_CONTROL")).args([action, &self.name])).await;
    }

    pub fn address(&self) -> &str {
        self.url.split(['@', '/']).nth(3).unwrap()
    }
}

pub async fn output(command: &mut Command) -> String {
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

pub fn connect(url: &str) -> Postgres {
    Postgres::connect(&BackendSettings::from_url(url).unwrap(), "").unwrap()
}

pub async fn open_with(backend: &Postgres, name: &str, set: impl FnOnce(&mut TopicSettings)) -> Arc<dyn Topic> {
    let spec = topic_spec(&[], set);
    until("the topic to open", async || backend.open_topic(name, spec.clone()).await.ok()).await
}

pub async fn open(backend: &Postgres, name: &str) -> Arc<dyn Topic> {
    open_with(backend, name, |_| {}).await
}

pub fn feed_spec(subscription: &str) -> FeedSpec {
    FeedSpec::new(subscription, Start::Earliest)
}

pub async fn attach(topic: &Arc<dyn Topic>, subscription: &str) -> Reader {
    Reader::new(topic.attach(feed_spec(subscription)).await.unwrap())
}
