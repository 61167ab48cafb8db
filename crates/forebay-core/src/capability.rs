//! What each back end can do. These tables decide what is refused, and the manual's are printed from them.

use std::fmt;

use crate::settings::kinds::either;
use crate::settings::{Durability, Overflow, SubscriptionSettings, TopicSettings};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackendKind {
    Embedded,
    Redis,
    RabbitMq,
    Kafka,
    Postgres,
}

use BackendKind::{Embedded, Kafka, Postgres, RabbitMq, Redis};

/// A row of the capability table.
pub struct CapabilityRow {
    pub capability: Capability,
    /// Completes "Kafka does not support ...".
    pub what: &'static str,
    pub backends: &'static [BackendKind],
}

/// Declares each capability together with its row, so that none can lack one.
macro_rules! capabilities {
    ($($name:ident: $what:literal => $backends:expr,)*) => {
        /// Something that not every back end can do.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub enum Capability {
            $(#[doc = $what] $name,)*
        }

        pub const TABLE: &[CapabilityRow] = &[$(CapabilityRow { capability: Capability::$name, what: $what, backends: &$backends },)*];
    };
}

capabilities! {
    Delay: "delayed events" => [Embedded, Postgres],
    Idempotency: "idempotency keys (`dedup_window`)" => [Embedded, Postgres, Redis],
    Seek: "seeking" => [Embedded, Postgres, Redis, Kafka],
    Replay: "replaying finished events" => [Embedded, Postgres, Redis, Kafka],
    Browse: "reading events without consuming them (`tail`, `trace`)" => [Embedded, Postgres, Redis, Kafka],

    Memory: "`durability = \"memory\"`" => [Embedded, Postgres, Redis, RabbitMq, Kafka],
    Disk: "`durability = \"disk\"`" => [Embedded, Postgres, Redis, RabbitMq],
    Replicated: "`durability = \"replicated\"`" => [Postgres, RabbitMq, Kafka],
    ReplicationFactor: "`replication_factor`" => [RabbitMq, Kafka],
    Partitions: "`partitions`" => [Embedded, Postgres, Redis, Kafka],
    Retention: "`retention`" => [Embedded, Postgres, Redis, RabbitMq, Kafka],
    MaxEvents: "`max_events`" => [Embedded, Postgres, Redis],
    MaxBytes: "`max_bytes`" => [Embedded, Postgres],
    BrokerName: "`broker_name`" => [Redis, RabbitMq, Kafka],
    Field: "`field`" => [Redis],
    KeyIndex: "`key_index`" => [Redis],
    Queue: "`queue = true`" => [RabbitMq],

    Group: "`group`" => [Redis, RabbitMq, Kafka],
    History: "`history`" => [Embedded, Postgres, Redis],
    BlockingBound: "a bound with `overflow = \"block\"`" => [Embedded, Postgres],
    DropOldest: "a bound with `overflow = \"drop-oldest\"`" => [Embedded, Postgres, Redis, RabbitMq, Kafka],
    DropNewest: "a bound with `overflow = \"drop-newest\"`" => [Embedded, Postgres, Redis, RabbitMq, Kafka],
    BacklogBytes: "`max_backlog_bytes`" => [Embedded, Postgres, RabbitMq, Kafka],
    BacklogAge: "`max_backlog_age`" => [Embedded, Postgres, Redis, RabbitMq, Kafka],
}

/// A key of `[backends.NAME]` beside `url`.
pub struct BackendOption {
    pub name: &'static str,
    pub meaning: &'static str,
    /// The value names a file, and a relative one starts at the configuration file.
    pub is_path: bool,
}

impl BackendOption {
    pub const fn text(name: &'static str, meaning: &'static str) -> Self {
        Self { name, meaning, is_path: false }
    }

    pub const fn path(name: &'static str, meaning: &'static str) -> Self {
        Self { name, meaning, is_path: true }
    }
}

/// Each takes the place of the URL's parameter of the same name.
const POSTGRES_OPTIONS: &[BackendOption] = &[
    BackendOption::text("schema", "The schema that holds Forebay's tables. By default `forebay`."),
    BackendOption::text("pool_size", "The most connections that one server opens, from 3 to 1000. By default 10."),
    BackendOption::text("password", "The password, in place of the URL's. It needs no escaping here."),
    BackendOption::path("sslrootcert", "A PEM file of certificate authorities to trust, in place of the system's."),
    BackendOption::path("sslcert", "A PEM file of the client's certificate."),
    BackendOption::path("sslkey", "A PEM file of the client's private key."),
];

const REDIS_OPTIONS: &[BackendOption] = &[
    BackendOption::text("username", "The ACL user to log in as, in place of the URL's."),
    BackendOption::text("password", "The password, in place of the URL's. It needs no escaping here."),
    BackendOption::path("tls_ca", "A PEM file of certificate authorities to trust, in place of the system's."),
    BackendOption::path("tls_cert", "A PEM file of the client's certificate."),
    BackendOption::path("tls_key", "A PEM file of the client's private key."),
];

const RABBITMQ_OPTIONS: &[BackendOption] = &[
    BackendOption::path("tls_ca", "A PEM file of certificate authorities to trust, beside the system's."),
    BackendOption::path("tls_cert", "A PEM file of the client's certificate."),
    BackendOption::path("tls_key", "A PEM file of the client's private key."),
    BackendOption::text("consumer_timeout", "The broker's setting of that name, if it is not `\"30m\"`."),
    BackendOption::text("max_unacked", "The most messages that a subscription holds of one queue. By default 1000000."),
];

/// The usual ones. Any other dotted name goes to librdkafka too, which refuses what it does not know.
const KAFKA_OPTIONS: &[BackendOption] = &[
    BackendOption::text("security.protocol", "`plaintext`, `ssl`, `sasl_plaintext` or `sasl_ssl`."),
    BackendOption::text("sasl.mechanism", "`PLAIN`, `SCRAM-SHA-256` or `SCRAM-SHA-512`."),
    BackendOption::text("sasl.username", "The name to log in with."),
    BackendOption::text("sasl.password", "Its password."),
    BackendOption::path("ssl.ca.location", "A PEM file of certificate authorities to trust."),
    BackendOption::path("ssl.certificate.location", "A PEM file of the client's certificate."),
    BackendOption::path("ssl.key.location", "A PEM file of the client's private key."),
];

impl BackendKind {
    pub const ALL: [Self; 5] = [Embedded, Postgres, Redis, RabbitMq, Kafka];

    pub fn supports(self, capability: Capability) -> bool {
        capability.row().backends.contains(&self)
    }

    /// `Err` with the [refusal](Self::refusal) unless this back end supports `capability`.
    pub fn require(self, capability: Capability) -> Result<(), String> {
        if self.supports(capability) { Ok(()) } else { Err(self.refusal(capability)) }
    }

    /// Says that this back end lacks `capability`, and names those that have it.
    pub fn refusal(self, capability: Capability) -> String {
        let row = capability.row();
        let able = either(row.backends.iter().map(Self::to_string).collect(), "and");
        let verb = if row.backends.len() == 1 { "does" } else { "do" };
        let advice = match capability {
            Capability::BlockingBound => ". Set overflow to \"drop-oldest\" or \"drop-newest\"",
            _ => "",
        };
        format!("{self} does not support {}; {able} {verb}{advice}", row.what.replace('`', ""))
    }

    /// Whether several servers can use it at once, so that each subscription needs a lease.
    pub fn is_shared(self) -> bool {
        match self {
            Embedded => false,
            Postgres | Redis | RabbitMq | Kafka => true,
        }
    }

    /// Whether it runs inside this process. It is then never out of reach, so calls wait for it.
    pub fn is_local(self) -> bool {
        match self {
            Embedded => true,
            Postgres | Redis | RabbitMq | Kafka => false,
        }
    }

    /// Whether other programs may create, change and trim its topics.
    pub fn has_other_clients(self) -> bool {
        match self {
            Embedded | Postgres => false,
            Redis | RabbitMq | Kafka => true,
        }
    }

    /// Whether a subscription keeps its backlog, tally and dead letters of a topic that it has left, or that is deleted.
    pub fn keeps_former_feeds(self) -> bool {
        match self {
            Embedded | Postgres => true,
            Redis | RabbitMq | Kafka => false,
        }
    }

    /// Whether its feeds can be [routed](crate::feed::Route), so that a `match` is looked up once for all of them.
    pub fn routes(self) -> bool {
        match self {
            Embedded | Postgres => true,
            Redis | RabbitMq | Kafka => false,
        }
    }

    /// Whether it records each event that ends other than acknowledged or filtered.
    pub fn records_dispositions(self) -> bool {
        match self {
            Embedded | Postgres => true,
            Redis | RabbitMq | Kafka => false,
        }
    }

    /// `None` is whatever the server gives.
    pub fn default_durability(self) -> Option<Durability> {
        match self {
            Embedded | Postgres => Some(Durability::Disk),
            Redis => None,
            RabbitMq | Kafka => Some(Durability::Replicated),
        }
    }

    pub fn options(self) -> &'static [BackendOption] {
        match self {
            Embedded => &[],
            Postgres => POSTGRES_OPTIONS,
            Redis => REDIS_OPTIONS,
            RabbitMq => RABBITMQ_OPTIONS,
            Kafka => KAFKA_OPTIONS,
        }
    }

    pub fn takes_option(self, name: &str) -> bool {
        self.options().iter().any(|option| option.name == name) || (self == Kafka && name.contains('.'))
    }
}

impl fmt::Display for BackendKind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Embedded => "the embedded store",
            Postgres => "PostgreSQL",
            Redis => "Redis",
            RabbitMq => "RabbitMQ",
            Kafka => "Kafka",
        })
    }
}

impl Capability {
    fn row(self) -> &'static CapabilityRow {
        &TABLE[self as usize]
    }

    /// Each key of a topic that asks something of its back end, with what it asks.
    pub fn needed_by_topic(topic: &TopicSettings) -> impl Iterator<Item = (&'static str, Self)> + use<> {
        needed([
            ("durability", Self::Memory, topic.durability == Some(Durability::Memory)),
            ("durability", Self::Disk, topic.durability == Some(Durability::Disk)),
            ("durability", Self::Replicated, topic.durability == Some(Durability::Replicated)),
            ("replication_factor", Self::ReplicationFactor, topic.replication_factor.is_some()),
            // One partition is what a back end without partitions has.
            ("partitions", Self::Partitions, topic.partitions > 1),
            ("retention", Self::Retention, topic.retention.is_some()),
            ("max_events", Self::MaxEvents, topic.max_events.is_some()),
            ("max_bytes", Self::MaxBytes, topic.max_bytes.is_some()),
            ("dedup_window", Self::Idempotency, true),
            ("broker_name", Self::BrokerName, topic.broker_name.is_some()),
            ("field", Self::Field, true),
            ("key_index", Self::KeyIndex, topic.key_index.is_some()),
            ("queue", Self::Queue, topic.queue),
        ])
    }

    /// Each key of a subscription that asks something of its topics' back ends, with what it asks.
    pub fn needed_by_subscription(
        settings: &SubscriptionSettings,
    ) -> impl Iterator<Item = (&'static str, Self)> + use<> {
        let at_the_bound = match settings.overflow {
            Overflow::Block => Self::BlockingBound,
            Overflow::DropOldest => Self::DropOldest,
            Overflow::DropNewest => Self::DropNewest,
        };
        needed([
            ("group", Self::Group, settings.group.is_some()),
            ("history", Self::History, settings.history.is_some()),
            ("max_backlog", at_the_bound, settings.max_backlog.is_some()),
            ("max_backlog_bytes", Self::BacklogBytes, settings.max_backlog_bytes.is_some()),
            ("max_backlog_bytes", at_the_bound, settings.max_backlog_bytes.is_some()),
            ("max_backlog_age", Self::BacklogAge, settings.max_backlog_age.is_some()),
        ])
    }
}

fn needed<const N: usize>(cases: [(&str, Capability, bool); N]) -> impl Iterator<Item = (&str, Capability)> {
    cases.into_iter().filter(|(_, _, applies)| *applies).map(|(key, capability, _)| (key, capability))
}
