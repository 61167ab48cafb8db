//! Keeping every client of one back end on its latest SASL password.

use std::sync::{Arc, Weak};

use forebay_core::settings::Secret;
use parking_lot::{Mutex, RwLock};
use rdkafka::ClientConfig;
use rdkafka::admin::AdminClient;
use rdkafka::client::DefaultClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext};
use rdkafka::error::KafkaResult;
use rdkafka::producer::{FutureProducer, Producer};

use super::client::{DropInBackground, SilentContext, describe_error};

/// A client that its [`Login`] can reach for as long as it lives.
pub(super) type Client<T> = Arc<DropInBackground<T>>;

/// Every client is made through this.
pub(super) struct Login {
    username: String,
    /// In place of the configured one. It is held while a client is made, so that none misses a change.
    new_password: RwLock<Option<Secret>>,
    clients: Mutex<Vec<Weak<dyn LogsIn>>>,
}

impl Login {
    pub fn new(username: &str) -> Arc<Self> {
        Arc::new(Self { username: username.into(), new_password: RwLock::default(), clients: Mutex::default() })
    }

    /// Has `create` make a client from `config` with the latest password.
    pub fn client<T: Send + 'static>(
        &self,
        mut config: ClientConfig,
        create: impl FnOnce(&ClientConfig) -> KafkaResult<T>,
    ) -> KafkaResult<Client<T>>
    where
        DropInBackground<T>: LogsIn,
    {
        let new_password = self.new_password.read();
        if let Some(password) = &*new_password {
            config.set("sasl.password", password.expose());
        }
        let client = Arc::new(DropInBackground::new(create(&config)?));
        let mut clients = self.clients.lock();
        clients.retain(|client| client.strong_count() > 0);
        clients.push(Arc::<DropInBackground<T>>::downgrade(&client));
        Ok(client)
    }

    pub fn new_password(&self) -> Option<Secret> {
        self.new_password.read().clone()
    }

    /// Open connections stay.
    pub fn set_password(&self, password: &Secret) {
        let mut new_password = self.new_password.write();
        *new_password = Some(password.clone());
        for client in self.clients.lock().iter().filter_map(Weak::upgrade) {
            if let Err(error) = client.set_credentials(&self.username, password.expose()) {
                tracing::warn!("a Kafka client keeps its old password: {}", describe_error(&error));
            }
        }
    }
}

pub(super) trait LogsIn: Send + Sync {
    fn set_credentials(&self, username: &str, password: &str) -> KafkaResult<()>;
}

impl<C: ConsumerContext> LogsIn for DropInBackground<BaseConsumer<C>> {
    fn set_credentials(&self, username: &str, password: &str) -> KafkaResult<()> {
        self.client().sasl_set_credentials(username, password)
    }
}

impl LogsIn for DropInBackground<FutureProducer<SilentContext>> {
    fn set_credentials(&self, username: &str, password: &str) -> KafkaResult<()> {
        self.client().sasl_set_credentials(username, password)
    }
}

impl LogsIn for DropInBackground<AdminClient<DefaultClientContext>> {
    fn set_credentials(&self, username: &str, password: &str) -> KafkaResult<()> {
        self.inner().sasl_set_credentials(username, password)
    }
}
