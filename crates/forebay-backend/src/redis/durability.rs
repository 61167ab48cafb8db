//! Whether Redis has a write on disk before it answers, and whether it may evict what it holds.

use std::collections::HashMap;

use forebay_core::diagnosis::Hazard;
use parking_lot::Mutex;

use super::connection::ManagedConnection;
use crate::Result;

/// The settings of the server behind the connection that publishes, as last read.
pub struct Durability {
    pub connection: ManagedConnection,
    last_check: Mutex<LastCheck>,
}

#[derive(Default)]
struct LastCheck {
    /// Of the connection through which the settings were read.
    generation: Option<u64>,
    shortfall: Option<String>,
    hazard: Option<Hazard>,
}

impl Durability {
    pub fn new(connection: ManagedConnection) -> Self {
        Self { connection, last_check: Mutex::default() }
    }

    /// What keeps the server from giving `durability = "disk"`, as last read.
    pub fn shortfall(&self) -> Option<String> {
        self.last_check.lock().shortfall.clone()
    }

    pub fn hazard(&self) -> Option<Hazard> {
        self.last_check.lock().hazard.clone()
    }

    /// The shortfall, read again if the connection has been made again since.
    pub async fn verified_shortfall(&self) -> Result<Option<String>> {
        if self.last_check.lock().generation != Some(self.connection.generation()) {
            self.check().await?;
        }
        Ok(self.shortfall())
    }

    pub async fn check(&self) -> Result<()> {
        let ask = |mut connection| async move {
            redis::cmd("PING").exec_async(&mut connection).await?;
            let mut config = redis::cmd("CONFIG");
            config.arg(&["GET", "appendonly", "appendfsync", "maxmemory", "maxmemory-policy"]);
            match config.query_async(&mut connection).await {
                Err(refusal) if refusal.code().is_some() => {}
                answer => return answer,
            }
            // Hosted servers that refuse CONFIG still tell of their memory.
            match redis::cmd("INFO").arg("memory").query_async::<String>(&mut connection).await {
                Err(refusal) if refusal.code().is_some() => Ok(HashMap::new()),
                answer => answer.map(|text| settings_in(&text)),
            }
        };
        let config = self.connection.with(ask).await?;
        let (shortfall, hazard) = (shortfall(&config), hazard(&config));
        *self.last_check.lock() = LastCheck { generation: Some(self.connection.generation()), shortfall, hazard };
        Ok(())
    }
}

/// The fields of an answer to `INFO`, named as `CONFIG` names them.
fn settings_in(info: &str) -> HashMap<String, String> {
    let fields = info.lines().filter_map(|line| line.split_once(':'));
    fields.map(|(name, value)| (name.replace('_', "-"), value.into())).collect()
}

/// The policy by which the server evicts keys, if it does.
fn eviction_policy(config: &HashMap<String, String>) -> Option<&str> {
    let has_limit = config.get("maxmemory").is_some_and(|limit| limit != "0");
    config.get("maxmemory-policy").map(String::as_str).filter(|policy| has_limit && *policy != "noeviction")
}

fn hazard(config: &HashMap<String, String>) -> Option<Hazard> {
    let policy = eviction_policy(config)?;
    let effect = match policy.starts_with("volatile") {
        true => {
            "idempotency keys and leases to make room. Then an event can be stored twice, and two servers can deliver at once"
        }
        false => "whole streams to make room",
    };
    Some(Hazard {
        why: format!("Its maxmemory-policy is {policy}, so at maxmemory Redis deletes {effect}."),
        fix: "Set maxmemory-policy to noeviction, with CONFIG SET and in redis.conf.".into(),
    })
}

fn shortfall(config: &HashMap<String, String>) -> Option<String> {
    let setting = |name: &str| config.get(name).map_or("", String::as_str);
    Some(match (setting("appendonly"), setting("appendfsync")) {
        ("", _) => "unknown, as it refuses CONFIG GET".into(),
        ("yes", "always") => format!("maxmemory-policy {}, not noeviction", eviction_policy(config)?),
        ("yes", sync) => format!("appendfsync {sync}, not always"),
        _ => "appendonly no, not yes".into(),
    })
}
