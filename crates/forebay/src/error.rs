use std::time::Duration;

use forebay_core::catalog::Refusal;
use forebay_core::diagnosis::RefusalReason;
use forebay_core::names::BadName;
use forebay_core::settings::SettingError;

pub type Result<T> = std::result::Result<T, Error>;

/// Why a call was refused or failed. Each message names the cause and holds no secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A name, id or argument is malformed.
    #[error("{0}")]
    Malformed(String),
    /// No such topic, subscription or event.
    #[error("{0}")]
    NotFound(String),
    /// The call does not suit the thing's present state, such as a pull on a push subscription.
    #[error("{0}")]
    Conflict(String),
    /// The subscription has expired, and needs a `resume`.
    #[error("{0}")]
    Expired(String),
    /// An event or a batch is past a limit.
    #[error("{0}")]
    TooLarge(String),
    /// An event fails its topic's schema, or asks for something that the topic cannot give.
    #[error("{0}")]
    Refused(String),
    /// A webhook's signature is missing, wrong or stale.
    #[error("{0}")]
    Unverified(String),
    /// Settings are wrong; nothing was changed.
    #[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("; "))]
    Settings(Vec<SettingError>),
    /// A subscription's `max_backlog` held the publish for all of `publish_timeout`.
    #[error("the backlog of the subscription {subscription} is full, and its overflow setting is \"block\"")]
    #[non_exhaustive]
    Blocked { subscription: String, retry_after: Duration },
    /// There is no room on the disk or at the broker; nothing was stored.
    #[error("{0}")]
    Full(String),
    /// Another server owns the subscription: ask the one at `url`.
    #[error("the server at {url} owns the subscription {subscription}")]
    #[non_exhaustive]
    Elsewhere { subscription: String, url: String },
    /// A broker did not answer, or Forebay is stopping. The outcome of a write is unknown.
    #[error("{0}")]
    Unavailable(String),
    /// The data directory cannot be opened, read or synced. The outcome of a write is unknown.
    #[error("{0}")]
    Store(String),
}

impl Error {
    pub(crate) fn stopped() -> Self {
        Self::Unavailable("Forebay has stopped".into())
    }

    pub(crate) fn refusal_reason(&self) -> RefusalReason {
        match self {
            Self::Malformed(_) => RefusalReason::Malformed,
            Self::NotFound(_) => RefusalReason::Unknown,
            Self::Conflict(_) => RefusalReason::Conflict,
            Self::Expired(_) => RefusalReason::Expired,
            Self::TooLarge(_) => RefusalReason::TooLarge,
            Self::Refused(_) | Self::Settings(_) => RefusalReason::Invalid,
            Self::Blocked { subscription, .. } => RefusalReason::Blocked(subscription.clone()),
            Self::Unverified(_) => RefusalReason::Signature,
            Self::Full(_) => RefusalReason::Full,
            Self::Elsewhere { .. } | Self::Unavailable(_) | Self::Store(_) => RefusalReason::Unavailable,
        }
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Malformed(message) => Self::Malformed(message),
            Refusal::NotFound(message) => Self::NotFound(message),
            Refusal::Conflict(message) => Self::Conflict(message),
            Refusal::Settings(errors) => Self::Settings(errors),
        }
    }
}

impl From<forebay_backend::Error> for Error {
    fn from(error: forebay_backend::Error) -> Self {
        use forebay_backend::Error as Backend;
        let message = error.to_string();
        match error {
            Backend::TopicMissing(_) | Backend::NotFound(_) => Self::NotFound(message),
            Backend::Invalid(_) | Backend::Unsupported(_) => Self::Refused(message),
            Backend::TooLarge(_) => Self::TooLarge(message),
            Backend::Full(_) => Self::Full(message),
            Backend::Unavailable(_) | Backend::Fenced => Self::Unavailable(message),
            Backend::Store(_) => Self::Store(message),
        }
    }
}

impl From<SettingError> for Error {
    fn from(error: SettingError) -> Self {
        Self::Settings(vec![error])
    }
}

impl From<BadName> for Error {
    fn from(error: BadName) -> Self {
        Self::Malformed(error.to_string())
    }
}
