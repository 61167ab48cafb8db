//! A `[backends.NAME]` table as librdkafka's configuration.

use std::collections::BTreeMap;
use std::sync::Arc;

use forebay_core::settings::{BackendSettings, Secret};
use rdkafka::ClientConfig;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::error::KafkaError;

use super::login::Login;
use crate::{Error, Result};

/// What the guarantees rest on, under each of librdkafka's names for it.
const RESERVED: &[&str] = &[
    "acks",
    "allow.auto.create.topics",
    "auto.commit.enable",
    "auto.offset.reset",
    "bootstrap.servers",
    "delivery.report.only.error",
    "delivery.timeout.ms",
    "enable.auto.commit",
    "enable.auto.offset.store",
    "enable.idempotence",
    "enable.partition.eof",
    "group.id",
    "message.max.bytes",
    "message.timeout.ms",
    "metadata.broker.list",
    "request.required.acks",
    "transactional.id",
];

/// The most that Forebay writes as one record; below the 100 MiB that a broker takes in one request.
pub(super) const RECORD_BYTES_MAX: usize = 96 * 1024 * 1024;

pub(super) struct Options {
    pub servers: String,
    pub login: Arc<Login>,
    given: BTreeMap<String, Secret>,
}

impl Options {
    pub fn new(settings: &BackendSettings) -> Result<Self> {
        let given = settings.options.clone();
        if let Some(key) = given.keys().find(|key| RESERVED.contains(&key.trim_start_matches("topic."))) {
            return Err(Error::Invalid(format!("the Kafka option {key} is Forebay's to set: remove it")));
        }
        let logs_in = given.get("security.protocol").is_some_and(|it| it.expose().to_lowercase().starts_with("sasl"));
        if !logs_in && let Some(key) = given.keys().find(|key| key.starts_with("sasl.")) {
            let fix = r#"set security.protocol to "sasl_ssl" or "sasl_plaintext""#;
            return Err(Error::Invalid(format!("the Kafka option {key} would be ignored: {fix}")));
        }
        let login = Login::new(given.get("sasl.username").map_or("", Secret::expose));
        Ok(Self { servers: servers(settings.url.expose())?, login, given })
    }

    /// For any kind of client. The user's options beat `tuning`.
    fn client(&self, tuning: &[(&str, &str)]) -> ClientConfig {
        let mut config = ClientConfig::new();
        config
            .set_log_level(RDKafkaLogLevel::Critical)
            .set("bootstrap.servers", &self.servers)
            .set("client.id", "forebay")
            .set("allow.auto.create.topics", "false")
            .set("enable.metrics.push", "false")
            .set("reconnect.backoff.max.ms", "1000")
            .set("socket.connection.setup.timeout.ms", "10000")
            .set("socket.keepalive.enable", "true")
            .set("socket.nagle.disable", "true");
        let given = |prefix: &str| self.given.keys().any(|key| key.starts_with(prefix));
        if given("sasl.") && !given("sasl.mechanism") {
            config.set("sasl.mechanisms", "PLAIN");
        }
        if !given("ssl.ca.") {
            // The linked OpenSSL knows only the path that it was built with.
            config.set("ssl.ca.location", "probe");
        }
        let options = self.given.iter().map(|(key, value)| (key.as_str(), value.expose()));
        for (key, value) in tuning.iter().copied().chain(options) {
            config.set(key, value);
        }
        config
    }

    pub fn plain(&self) -> ClientConfig {
        self.client(&[])
    }

    /// An admin request waits for a controller that the client has lost track of, and only this refresh looks for it.
    pub fn admin(&self) -> ClientConfig {
        self.client(&[("topic.metadata.refresh.interval.ms", "5000")])
    }

    pub fn producer(&self) -> ClientConfig {
        let mut config = self.client(&[
            ("partitioner", "murmur2_random"),
            ("linger.ms", "0"),
            ("batch.size", "262144"),
            ("queue.buffering.max.kbytes", "131072"),
            ("topic.metadata.propagation.max.ms", "3000"),
        ]);
        config
            .set("enable.idempotence", "true")
            // Well past the writer's own time-out, which must come first.
            .set("message.timeout.ms", "60000")
            .set("message.max.bytes", RECORD_BYTES_MAX.to_string());
        config
    }

    /// For partitions assigned by hand. `out_of_range` is `error` or `earliest`.
    pub fn consumer(&self, group: &str, out_of_range: &str) -> ClientConfig {
        let mut config = self.client(&[
            // The size counts only values, so this is what bounds records that are mostly headers.
            ("queued.min.messages", "5000"),
            ("queued.max.messages.kbytes", "4096"),
            ("fetch.max.bytes", "2097152"),
            ("max.partition.fetch.bytes", "524288"),
            // The default second would starve a consumer that empties its queue faster than that.
            ("fetch.queue.backoff.ms", "10"),
            ("fetch.error.backoff.ms", "100"),
            ("fetch.wait.max.ms", "200"),
            // Or a body that was damaged on the broker's disk would be delivered as it is.
            ("check.crcs", "true"),
            // Without membership, this only bounds how long a commit waits for a coordinator.
            ("session.timeout.ms", "4000"),
        ]);
        config
            .set("group.id", group)
            .set("enable.auto.commit", "false")
            .set("enable.auto.offset.store", "false")
            .set("enable.partition.eof", "true")
            .set("auto.offset.reset", out_of_range);
        config
    }

    /// Why a client could not be built. librdkafka's own message would quote the value.
    pub fn refusal(&self, error: KafkaError) -> Error {
        Error::Invalid(self.redact(match error {
            KafkaError::ClientConfig(_, why, key, _) => format!("the Kafka option {key} is wrong: {why}"),
            other => format!("the Kafka options are wrong: {other}"),
        }))
    }

    pub fn redact(&self, text: String) -> String {
        let is_secret = |key: &str| ["password", "secret", "pem", "config"].iter().any(|word| key.contains(word));
        let given = self.given.iter().filter(|(key, _)| is_secret(key)).map(|(_, value)| value);
        let new_password = self.login.new_password();
        let secrets = new_password.iter().chain(given).filter(|secret| !secret.expose().is_empty());
        secrets.fold(text, |text, secret| text.replace(secret.expose(), "***"))
    }
}

fn servers(url: &str) -> Result<String> {
    let list = url.split_once("://").map_or("", |(_, list)| list).trim_end_matches('/');
    let servers: Vec<&str> = list.split(',').map(str::trim).collect();
    if servers.iter().any(|server| server.is_empty() || server.contains(['@', '/', '?'])) {
        let form = "kafka://host:port,host:port; a log-in goes in the options sasl.username and sasl.password";
        return Err(Error::Invalid(format!("a Kafka URL has the form {form}")));
    }
    Ok(servers.join(","))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_url_lists_servers_and_never_echoes_a_password() {
        assert_eq!(servers("kafka://a:1, [::1]:2/").unwrap(), "a:1,[::1]:2");
        for bad in ["kafka://", "kafka://a:1,", "kafka://me:hunter2@a:1", "kafka://a:1/topic"] {
            assert!(!servers(bad).unwrap_err().to_string().contains("hunter2"));
        }
    }
}
