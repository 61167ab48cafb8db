//! Publishing: the limits, the schema, the blocking bounds, and then the topic.

mod checks;
mod dead_letters;

use std::sync::Arc;
use std::time::Duration;

use forebay_core::catalog::TopicDefinition;
use forebay_core::dispatcher::{Admission, Size};
use forebay_core::event::{NewEvent, Published};
use forebay_core::names::check_name;
use forebay_core::settings::Table;
use tokio::time::{Instant, timeout_at};

use self::checks::{check_for_topic, check_schema, check_sizes};
use crate::config::LiveConfig;
use crate::error::{Error, Result};
use crate::topic::{BlockingBound, Reservation, Topic, Topics, compile_schema};

#[derive(Clone)]
pub(crate) struct Publisher {
    config: LiveConfig,
    topics: Topics,
}

impl Publisher {
    pub fn new(config: LiveConfig, topics: Topics) -> Self {
        Self { config, topics }
    }

    pub async fn publish(&self, name: &str, mut events: Vec<NewEvent>) -> Result<Vec<Published>> {
        let config = self.config.get();
        let size = check_sizes(&config.engine, &mut events)?;
        let topic = match self.topics.existing(name) {
            Some(topic) => topic,
            None if check_name(name).map(|()| config.engine.allows_undeclared(name))? => {
                // A refused publish creates nothing.
                let definition = TopicDefinition::new(&config, name, Table::new())?;
                check_for_topic(name, &definition, &events)?;
                if let Some(schema) = Box::pin(compile_schema(name, definition.settings().schema.as_ref())).await? {
                    Box::pin(check_schema(name, schema, &events)).await?;
                }
                Box::pin(self.topics.get_or_create(name)).await?
            }
            None => return Err(self.topics.not_found(name)),
        };
        let topic_config = topic.config();
        check_for_topic(name, &topic_config.definition, &events)?;
        if let Some(schema) = &topic_config.schema {
            Box::pin(check_schema(name, schema.clone(), &events)).await?;
        }
        let bounds = topic.blocking_bounds();
        if events.is_empty() {
            return Ok(Vec::new());
        } else if bounds.is_empty() {
            return topic.append(events).await;
        }
        let room = Box::pin(reserve(&bounds, size, config.engine.publish_timeout)).await?;
        // The room stays taken until the outcome is known, even if the caller stops waiting.
        let appending = tokio::spawn(async move { (topic.append(events).await, room).0 });
        appending.await.map_err(|error| Error::Unavailable(error.to_string()))?
    }

    /// Refuses an event as a publish to this topic would, and stores nothing.
    pub async fn check(&self, topic: &Topic, event: NewEvent) -> Result<()> {
        let (mut events, config) = ([event], topic.config());
        check_sizes(&self.config.get().engine, &mut events)?;
        check_for_topic(&topic.name, &config.definition, &events)?;
        match config.schema.clone() {
            Some(schema) => check_schema(&topic.name, schema, &events).await,
            None => Ok(()),
        }
    }

    /// Publishes what Forebay itself has to say, which no schema or bound may hold up.
    pub async fn publish_own(&self, name: &str, events: Vec<NewEvent>) -> Result<()> {
        self.topics.get_or_create(name).await?.append(events).await.map(drop)
    }
}

/// Takes room under every blocking bound at once, so that no two publishers can each hold what the other needs.
async fn reserve(bounds: &[Arc<BlockingBound>], size: Size, patience: Duration) -> Result<Vec<Reservation>> {
    let until = Instant::now() + patience;
    let first_that_says = |wanted| bounds.iter().find(|bound| bound.admission(size) == wanted);
    let mut has_waited = false;
    loop {
        BlockingBound::read_backlogs(bounds, std::mem::replace(&mut has_waited, true)).await?;
        if let Some(bound) = first_that_says(Admission::Never) {
            let (events, bytes, name) = (size.events, size.bytes, &bound.subscription);
            return Err(Error::TooLarge(format!(
                "{events} events of {bytes} bytes can never fit under the blocking bound of the subscription {name}"
            )));
        }
        if let Some(full) = first_that_says(Admission::Wait) {
            let changed = full.changed();
            if full.admission(size) == Admission::Wait && timeout_at(until, changed).await.is_err() {
                let subscription = full.subscription.to_string();
                return Err(Error::Blocked { subscription, retry_after: Duration::from_secs(1) });
            }
        } else if let Some(room) = bounds.iter().map(|bound| bound.reserve(size)).collect() {
            return Ok(room);
        }
    }
}
