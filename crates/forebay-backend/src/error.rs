use forebay_core::feed_state::BadChange;

pub type Result<T> = std::result::Result<T, Error>;

/// Why a back end could not do something. Each message is a sentence for users, with no secret in it.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// The broker does not have the topic, and it was not ours to create.
    #[error("the topic {0} does not exist at its broker")]
    TopicMissing(String),
    /// No such event.
    #[error("{0}")]
    NotFound(String),
    /// The request can never succeed as it is; nothing was changed.
    #[error("{0}")]
    Invalid(String),
    /// The back end has no such operation; nothing was changed.
    #[error("{0}")]
    Unsupported(String),
    /// An event is beyond the broker's own limit; it was not stored.
    #[error("{0}")]
    TooLarge(String),
    /// There is no room; nothing was stored.
    #[error("{0}")]
    Full(String),
    /// The back end cannot be reached or did not answer. A write's outcome is unknown.
    #[error("{0}")]
    Unavailable(String),
    /// Another server owns the subscription now.
    #[error("another server has taken over the subscription")]
    Fenced,
    /// The data directory is in use, damaged or from a newer version, or reading or syncing it failed.
    #[error("{0}")]
    Store(String),
}

impl Error {
    pub(crate) fn feed_ended() -> Self {
        Self::Unavailable("the feed has ended, and must be attached afresh".into())
    }

    pub(crate) fn bad_cursor() -> Self {
        Self::Invalid("after must be the \"next\" of an earlier page".into())
    }
}

impl From<BadChange> for Error {
    fn from(error: BadChange) -> Self {
        match error {
            BadChange::WrongCount(_) => damaged(error),
            _ => Self::Invalid(error.to_string()),
        }
    }
}

pub(crate) fn damaged(what: impl std::fmt::Display) -> Error {
    Error::Store(format!("the store is damaged: {what}; restore it from a backup"))
}
