//! Another team's program.

use std::ops::Range;

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, FromRedisValue};

use crate::reader::Reader;
use crate::rig::{REDIS, Rig, until, variable};

pub struct Client(MultiplexedConnection);

/// A rig, a plain client of its Redis, and the name of its topic's stream.
pub async fn setup() -> (Rig, Client, String) {
    let rig = Rig::new(&REDIS).await;
    let (client, name) = (Client::connect(&variable("REDIS_URL")).await.unwrap(), rig.name.clone());
    (rig, client, name)
}

impl Client {
    pub async fn connect(url: &str) -> Option<Self> {
        let config = AsyncConnectionConfig::new().set_response_timeout(None).set_connection_timeout(None);
        redis::Client::open(url).unwrap().get_multiplexed_async_connection_with_config(&config).await.ok().map(Self)
    }

    /// Runs a command whose words are separated by spaces.
    pub async fn ask<T: FromRedisValue>(&self, line: impl AsRef<str>) -> T {
        let words: Vec<&str> = line.as_ref().split(' ').collect();
        redis::Cmd::new().arg(words).query_async(&mut self.0.clone()).await.unwrap()
    }

    pub async fn tell(&self, line: impl AsRef<str>) {
        self.ask::<()>(line).await;
    }

    pub async fn pipeline<T: FromRedisValue>(&self, pipeline: &redis::Pipeline) -> T {
        pipeline.query_async(&mut self.0.clone()).await.unwrap()
    }

    pub async fn add(&self, stream: &str, numbers: Range<u64>) -> Vec<String> {
        let mut pipeline = redis::pipe();
        for number in numbers {
            pipeline.cmd("XADD").arg(&[stream, "*", "data"]).arg(number);
        }
        self.pipeline(pipeline.atomic()).await
    }

    pub async fn expect_length(&self, stream: &str, length: u64) {
        let has_it = async || (self.ask::<u64>(format!("XLEN {stream}")).await == length).then_some(());
        until(&format!("{length} entries to be left"), has_it).await;
    }

    /// Returns once the topic's watch has made a whole round, with its trimming, that began after this call.
    pub async fn await_survey(&self, stream: &str) {
        // Each survey puts right the record of the stream's first entry, and no one else here does.
        let key = format!("forebay:v1:{{{stream}}}:ids");
        let record = async || {
            serde_json::from_str::<serde_json::Value>(&self.ask::<String>(format!("GET {key}")).await).unwrap()
        };
        for _twice in 0..2 {
            let mut spoilt = record().await;
            spoilt["first"] = "0-0".into();
            self.tell(format!("SET {key} {spoilt}")).await;
            until("a survey", async || (record().await["first"] != "0-0").then_some(())).await;
        }
    }
}

/// Waits until the feed asks for a request by itself, and has counted `count` events as lost.
pub async fn expect_lost(reader: &mut Reader, count: u64) {
    until(&format!("{count} events to be counted as lost"), async || {
        if reader.extent.has_changed().unwrap() {
            reader.extent.mark_unchanged();
            reader.change([]).await;
        }
        (reader.status.tally.lost == count).then_some(())
    })
    .await;
}

/// The id of the entry that holds an event of a topic's base stream.
pub fn entry_id(id: &str) -> &str {
    id.rsplit_once('-').unwrap().0
}
