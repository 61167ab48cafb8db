//! Why a try failed. The cause is named where the failure is seen, and turned into text last.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::settings::key::unknown;

/// The most of an error's text that is kept, in characters.
const TEXT_CHARS_MAX: usize = 1000;

/// Why a try failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Cause {
    /// The target's name has no address.
    Dns,
    /// Nothing listens on the target's port.
    Refused,
    /// There is no route to the target, or it did not take the connection in time.
    Unreachable,
    /// The TLS handshake failed.
    Tls,
    /// The target resolves outside `target_networks`.
    ForbiddenAddress,
    /// The request went out, and the connection ended with no answer.
    Broken,
    /// No answer within `timeout`.
    Timeout,
    /// An answer that is not 2xx.
    Status,
    /// The consumer that pulled it gave it back as failed.
    Nack,
    /// Its lease ran out.
    Lease,
    /// A handler's error or panic.
    Handler,
    /// An operator made it a dead letter.
    Parked,
}

impl Cause {
    #[doc(hidden)]
    pub const ALL: [Self; 12] = [
        Self::Dns,
        Self::Refused,
        Self::Unreachable,
        Self::Tls,
        Self::ForbiddenAddress,
        Self::Broken,
        Self::Timeout,
        Self::Status,
        Self::Nack,
        Self::Lease,
        Self::Handler,
        Self::Parked,
    ];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Dns => "dns",
            Self::Refused => "refused",
            Self::Unreachable => "unreachable",
            Self::Tls => "tls",
            Self::ForbiddenAddress => "forbidden-address",
            Self::Broken => "broken",
            Self::Timeout => "timeout",
            Self::Status => "status",
            Self::Nack => "nack",
            Self::Lease => "lease",
            Self::Handler => "handler",
            Self::Parked => "parked",
        }
    }

    /// Whether no connection was made, so that the event cannot be at fault.
    pub fn is_no_connection(self) -> bool {
        matches!(self, Self::Dns | Self::Refused | Self::Unreachable | Self::Tls | Self::ForbiddenAddress)
    }
}

impl fmt::Display for Cause {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

impl FromStr for Cause {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let cause = Self::ALL.into_iter().find(|cause| cause.as_str().eq_ignore_ascii_case(text));
        cause.ok_or_else(|| unknown("cause", text, Self::ALL.map(Self::as_str)))
    }
}

/// One failed try. `Display` gives the whole text, which may quote the event.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeliveryError {
    pub cause: Cause,
    /// The HTTP status of the target's answer.
    pub status: Option<u16>,
    /// Forebay's own words, which never quote the event. Empty where the consumer's words say it all.
    pub message: String,
    /// The consumer's own words: the start of the target's body, the nack's reason or the handler's error.
    pub answer: Option<String>,
}

impl DeliveryError {
    pub fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, status: None, message: shortened(message.into()), answer: None }
    }

    /// A nack or a handler's error, of which Forebay knows only the reason given.
    pub fn reported(cause: Cause, reason: impl Into<String>) -> Self {
        Self::new(cause, "").with_answer(reason)
    }

    pub fn with_status(mut self, status: u16) -> Self {
        self.status = Some(status);
        self
    }

    /// An empty answer counts as none.
    pub fn with_answer(mut self, answer: impl Into<String>) -> Self {
        self.answer = Some(shortened(answer.into())).filter(|answer| !answer.is_empty());
        self
    }

    /// The text without the consumer's words, for those who may not read the events.
    pub fn without_answer(&self) -> &str {
        match (self.message.as_str(), &self.answer, self.cause) {
            ("", None, _) => "the consumer gave no reason",
            ("", Some(_), Cause::Nack) => "the consumer sent a nack",
            ("", Some(_), _) => "the handler failed",
            (message, ..) => message,
        }
    }
}

impl fmt::Display for DeliveryError {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.answer {
            None => formatter.write_str(self.without_answer()),
            Some(answer) if self.message.is_empty() => formatter.write_str(answer),
            Some(answer) => formatter.write_str(&shortened(format!("{}: {answer}", self.message))),
        }
    }
}

fn shortened(mut text: String) -> String {
    if let Some((end, _)) = text.char_indices().nth(TEXT_CHARS_MAX) {
        text.truncate(end);
        text.shrink_to_fit();
    }
    text
}

/// The cause and status that an error's text shows, for dead letters that were stored with their text alone.
/// The reason of a nack or a handler is free text, and shows neither.
pub fn shown_by(text: &str) -> (Option<Cause>, Option<u16>) {
    const OPENINGS: [(&str, Cause); 5] = [
        ("the connection broke: ", Cause::Broken),
        ("the target did not answer within ", Cause::Timeout),
        ("the handler took over ", Cause::Timeout),
        ("the lease ran out", Cause::Lease),
        ("the handler panicked: ", Cause::Handler),
    ];
    if let Some(rest) = text.strip_prefix("parked by an operator") {
        return (Some(Cause::Parked), rest.strip_prefix(" after: ").and_then(status_shown_by));
    }
    if let Some(status) = status_shown_by(text) {
        return (Some(Cause::Status), Some(status));
    }
    let by_opening = || OPENINGS.into_iter().find(|(opening, _)| text.starts_with(opening)).map(|(_, cause)| cause);
    (text.strip_prefix("cannot connect: ").map_or_else(by_opening, connection_cause_shown_by), None)
}

fn status_shown_by(text: &str) -> Option<u16> {
    let rest = text.strip_prefix("HTTP ").or_else(|| text.strip_prefix("the target answered "))?;
    let digits = rest.split(|letter: char| !letter.is_ascii_digit()).next()?;
    digits.parse().ok().filter(|status| (100..1000).contains(status))
}

/// `why` is the system's or the TLS library's message.
fn connection_cause_shown_by(why: &str) -> Option<Cause> {
    const SIGNS: [(Cause, &[&str]); 4] = [
        (Cause::Tls, &["certificate", "tls", "fatal alert", "corrupt message", "peer "]),
        (Cause::Dns, &["lookup address", "resolve"]),
        (Cause::Refused, &["refused"]),
        (Cause::Unreachable, &["timed out", "unreachable", "no route"]),
    ];
    let why = why.to_ascii_lowercase();
    SIGNS.into_iter().find(|(_, signs)| signs.iter().any(|sign| why.contains(sign))).map(|(cause, _)| cause)
}

/// A count for each cause.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CauseCounts(pub(crate) [u64; Cause::ALL.len()]);

impl CauseCounts {
    pub fn count(&mut self, cause: Cause) {
        self.0[cause as usize] += 1;
    }

    pub fn get(&self, cause: Cause) -> u64 {
        self.0[cause as usize]
    }

    /// The causes that have been counted at least once.
    pub fn iter(&self) -> impl Iterator<Item = (Cause, u64)> {
        Cause::ALL.into_iter().zip(self.0).filter(|(_, count)| *count > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cause_has_one_name_and_one_count() {
        for cause in Cause::ALL {
            assert_eq!(serde_json::json!(cause), cause.as_str());
            assert_eq!(cause.as_str().to_uppercase().parse(), Ok(cause));
            let mut counts = CauseCounts::default();
            counts.count(cause);
            assert_eq!(counts.iter().collect::<Vec<_>>(), [(cause, 1)]);
        }
        assert!("timeuot".parse::<Cause>().unwrap_err().contains("did you mean \"timeout\""));
    }

    #[test]
    fn the_consumers_words_are_kept_apart_and_joined_last() {
        let status = DeliveryError::new(Cause::Status, "HTTP 500").with_answer("no order 7");
        assert_eq!((&*status.to_string(), status.without_answer()), ("HTTP 500: no order 7", "HTTP 500"));
        let nack = DeliveryError::reported(Cause::Nack, "no order 7");
        assert_eq!((&*nack.to_string(), nack.without_answer()), ("no order 7", "the consumer sent a nack"));
        assert_eq!(DeliveryError::reported(Cause::Nack, "").to_string(), "the consumer gave no reason");
        assert_eq!(status.with_answer("é".repeat(5000)).to_string().chars().count(), TEXT_CHARS_MAX);
    }

    #[test]
    fn an_old_text_gives_the_cause_and_status_that_it_shows() {
        let cases = [
            ("HTTP 422 Unprocessable Entity: HTTP 500", Some(Cause::Status), Some(422)),
            ("HTTP 307 Temporary Redirect; redirects are not followed", Some(Cause::Status), Some(307)),
            ("the target answered 500 Internal Server Error", Some(Cause::Status), Some(500)),
            ("parked by an operator", Some(Cause::Parked), None),
            ("parked by an operator after: HTTP 500 Internal Server Error", Some(Cause::Parked), Some(500)),
            ("cannot connect: Connection refused (os error 111)", Some(Cause::Refused), None),
            ("cannot connect: failed to lookup address information: Name not known", Some(Cause::Dns), None),
            ("cannot connect: invalid peer certificate: UnknownIssuer", Some(Cause::Tls), None),
            ("cannot connect: timed out", Some(Cause::Unreachable), None),
            ("the connection broke: connection closed before message completed", Some(Cause::Broken), None),
            ("the target did not answer within 30s", Some(Cause::Timeout), None),
            ("the lease ran out", Some(Cause::Lease), None),
            ("the handler panicked: oops", Some(Cause::Handler), None),
            ("HTTP 5000 is no status", None, None),
            ("no such order", None, None),
        ];
        for (text, cause, status) in cases {
            assert_eq!(shown_by(text), (cause, status), "{text}");
        }
    }
}
