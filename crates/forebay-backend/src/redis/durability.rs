//! Whether Redis has a write on disk before it answers.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::link::Link;
use crate::Result;

/// The settings of the server behind the link that publishes, as last read.
pub struct Durability {
    pub link: Link,
    verdict: Mutex<Verdict>,
}

#[derive(Default)]
struct Verdict {
    /// Of the connection through which the settings were read.
    generation: Option<u64>,
    shortfall: Option<String>,
}

impl Durability {
    pub fn new(link: Link) -> Self {
        Self { link, verdict: Mutex::default() }
    }

    /// What keeps the server from giving `durability = "disk"`, as last read.
    pub fn shortfall(&self) -> Option<String> {
        self.verdict.lock().shortfall.clone()
    }

    /// The shortfall, read again if the link has reconnected since.
    pub async fn verified_shortfall(&self) -> Result<Option<String>> {
        if self.verdict.lock().generation != Some(self.link.generation()) {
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
                Err(refusal) if refusal.code().is_some() => Ok(HashMap::new()),
                answer => answer,
            }
        };
        let shortfall = shortfall(&self.link.with(ask).await?);
        *self.verdict.lock() = Verdict { generation: Some(self.link.generation()), shortfall };
        Ok(())
    }
}

fn shortfall(config: &HashMap<String, String>) -> Option<String> {
    let setting = |name: &str| config.get(name).map_or("", String::as_str);
    let policy = setting("maxmemory-policy");
    Some(match (setting("appendonly"), setting("appendfsync")) {
        ("", _) => "unknown, as it refuses CONFIG GET".into(),
        ("yes", "always") if setting("maxmemory") != "0" && policy.starts_with("allkeys") => {
            format!("maxmemory-policy {policy}, not noeviction")
        }
        ("yes", "always") => return None,
        ("yes", sync) => format!("appendfsync {sync}, not always"),
        _ => "appendonly no, not yes".into(),
    })
}
