//! What each back end can do.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum BackendKind {
    Embedded,
    Redis,
    RabbitMq,
    Kafka,
}
