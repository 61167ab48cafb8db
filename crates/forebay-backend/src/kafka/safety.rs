//! Whether Forebay's own topics keep what it writes there. Someone may have made or changed them by hand.

use std::sync::Arc;
use std::time::Duration;

use forebay_core::diagnosis::Hazard;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};

use super::client::REQUEST_TIMEOUT;
use super::cluster::Cluster;
use super::damage::Damage;
use super::ffi::{self, Config};
use super::internal_topics::{OWNERS_TOPIC, STATE_TOPIC, is_internal};
use crate::Result;

const CHECK_EVERY: Duration = Duration::from_secs(5);
/// Longer than a claim takes to be judged.
const COMPACTION_LAG_MIN: i64 = 30_000;

fn contents(topic: &str) -> &'static str {
    match topic {
        STATE_TOPIC => "subscriptions' places, attempts and ledgers",
        OWNERS_TOPIC => "who owns each subscription, and which are paused",
        _ => "dead letters",
    }
}

/// Each setting of one of Forebay's topics that is unsafe, with a safe value.
fn unsafe_settings(topic: &str, config: &Config) -> Vec<(&'static str, &'static str)> {
    let differs = |key: &str, safe: &str| config.get(key).is_some_and(|value| value != safe);
    let mut needed = vec![("unclean.leader.election.enable", "false")];
    if [STATE_TOPIC, OWNERS_TOPIC].contains(&topic) {
        let compacts = config.get("cleanup.policy").is_some_and(|policy| policy.contains("compact"));
        if !compacts || differs("retention.ms", "-1") || differs("retention.bytes", "-1") {
            needed.push(("cleanup.policy", "compact"));
        }
    } else {
        needed.extend([("cleanup.policy", "delete"), ("retention.ms", "-1"), ("retention.bytes", "-1")]);
    }
    if topic == OWNERS_TOPIC {
        needed.push(("message.timestamp.type", "LogAppendTime"));
        let lag = config.get("min.compaction.lag.ms").and_then(|millis| millis.parse::<i64>().ok());
        needed.extend(lag.filter(|lag| *lag < COMPACTION_LAG_MIN).map(|_| ("min.compaction.lag.ms", "60000")));
    }
    needed.retain(|(key, safe)| differs(key, safe));
    needed
}

fn hazard(topic: &str, config: &Config) -> Option<Hazard> {
    let settings = Some(unsafe_settings(topic, config)).filter(|settings| !settings.is_empty())?;
    let theirs: Vec<_> = settings.iter().map(|(key, _)| format!("{key} = {}", config[*key])).collect();
    let ours: Vec<_> = settings.iter().map(|(key, safe)| format!("{key}={safe}")).collect();
    Some(Hazard {
        why: format!("The topic {topic} has {}, so Kafka can lose {}.", theirs.join(" and "), contents(topic)),
        fix: format!("Set {} on the topic {topic}.", ours.join(",")),
    })
}

impl Cluster {
    /// Of every own topic that is unsafe, as far as a finding has room.
    pub fn hazard(&self) -> Option<Hazard> {
        let topics = self.own_topics.lock();
        let hazards = topics.values().flat_map(|topic| topic.settings.iter().chain(topic.damage.values()));
        let join =
            |one: Hazard, next: Hazard| Hazard { why: one.why + " " + &next.why, fix: one.fix + " " + &next.fix };
        hazards.take(3).cloned().reduce(join)
    }

    pub fn has_unsafe_settings(&self, topic: &str) -> bool {
        self.own_topics.lock().get(topic).is_some_and(|topic| topic.settings.is_some())
    }

    pub fn has_damage(&self, topic: &str, partition: i32) -> bool {
        self.own_topics.lock().get(topic).is_some_and(|topic| topic.damage.contains_key(&partition))
    }

    /// Damage in other topics is reported by the feeds that count its events.
    pub fn note_damage(&self, topic: &str, Damage { partition, reason, .. }: &Damage) {
        if is_internal(topic) {
            let lost = contents(topic);
            let hazard = Hazard {
                why: format!("Partition {partition} of {topic} is damaged ({reason}), and has lost some of {lost}."),
                fix: "Check the broker's disk, and then restart Forebay to clear this.".into(),
            };
            self.own_topics.lock().entry(topic.into()).or_default().damage.insert(*partition, hazard);
        }
    }

    /// Has one of Forebay's topics checked from the next round on.
    pub fn watch_own_topic(&self, topic: &str) {
        self.own_topics.lock().entry(topic.into()).or_default();
    }

    /// Checks it now too, and gives its settings if they may be read.
    pub async fn check_own_topic(self: &Arc<Self>, topic: &str) -> Result<Option<Config>> {
        let config = self.config(topic).await?;
        let settings = config.as_ref().and_then(|config| hazard(topic, config));
        self.own_topics.lock().entry(topic.into()).or_default().settings = settings;
        Ok(config)
    }

    pub async fn keep_checking_own_topics(self: Arc<Self>) {
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            let names: Vec<String> = self.own_topics.lock().keys().cloned().collect();
            if names.is_empty() {
                continue;
            }
            let read = move |cluster: &Self| ffi::configs(cluster.admin.inner(), &names, REQUEST_TIMEOUT);
            for (name, config) in self.call("read the settings of its topics", read).await.unwrap_or_default() {
                let mut topics = self.own_topics.lock();
                match config {
                    Ok(config) => topics.entry(name.clone()).or_default().settings = hazard(&name, &config),
                    Err(KafkaError::AdminOp(Code::UnknownTopicOrPartition)) => drop(topics.remove(&name)),
                    Err(_) => {}
                }
            }
        }
    }
}
