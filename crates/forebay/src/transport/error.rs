//! Why a request got no answer.

pub(super) const ONLY_HTTP2: &str =
    "the host speaks only HTTP/2, and Forebay sends HTTP/1.1; allow that there, or put a proxy before it";

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransportError {
    /// Nothing was sent.
    #[error("cannot connect: {1}")]
    Connect(ConnectFailure, String),
    /// The request may have been received.
    #[error("the connection broke: {0}")]
    Broken(String),
    #[error("the answer is longer than {0} bytes")]
    TooLong(usize),
}

/// In order of how far the connection got. Of a name's several addresses, the one that got furthest counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ConnectFailure {
    /// The name has no address, or its lookup did not end in time.
    Dns,
    /// It has no address within `target_networks`.
    ForbiddenAddress,
    /// There is no route, or nothing answered.
    Unreachable,
    /// Nothing listens on the port.
    Refused,
    /// The TLS handshake failed, or did not end in time.
    Tls,
}

impl TransportError {
    pub(super) fn broken(error: &hyper::Error) -> Self {
        let cause = std::error::Error::source(error).map(|cause| format!(": {cause}")).unwrap_or_default();
        Self::Broken(format!("{error}{cause}"))
    }
}
