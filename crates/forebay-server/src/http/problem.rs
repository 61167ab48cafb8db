//! Refusals, as RFC 9457 problem documents.

use std::fmt::Display;
use std::time::Duration;

use axum::response::{IntoResponse, Response};
use forebay::Error;
use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, StatusCode};
use serde::Serialize;
use utoipa::ToSchema;

use super::json_answer;

pub const PROBLEM_JSON: &str = "application/problem+json";
/// A detail may quote the request, which may be huge.
const DETAIL_BYTES_MAX: usize = 2000;

#[derive(Debug)]
pub struct Problem {
    pub status: StatusCode,
    pub detail: String,
    retry_after: Option<Duration>,
    /// The URL of the server that can answer.
    pub(super) owner: Option<String>,
    /// The subscription that blocked a publish, which `detail` names.
    pub(super) blocker: Option<String>,
    /// The engine refused the call, rather than the HTTP layer before it.
    pub(super) is_from_engine: bool,
}

/// An RFC 9457 problem document.
#[derive(Serialize, ToSchema)]
#[schema(as = Problem)]
pub(super) struct Document<'a> {
    /// Always `about:blank`: the status says what kind of problem it is.
    r#type: &'a str,
    /// The status's usual name.
    title: &'a str,
    status: u16,
    /// The cause.
    detail: &'a str,
}

impl Problem {
    pub fn new(status: StatusCode, detail: impl Display) -> Self {
        let mut detail = detail.to_string();
        if detail.len() > DETAIL_BYTES_MAX {
            detail.truncate(detail.floor_char_boundary(DETAIL_BYTES_MAX));
            detail.push('…');
        }
        Self { status, detail, retry_after: None, owner: None, blocker: None, is_from_engine: false }
    }

    pub fn malformed(detail: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, detail)
    }

    pub fn forbidden(detail: impl Display) -> Self {
        Self::new(StatusCode::FORBIDDEN, detail)
    }

    pub fn too_large(detail: impl Display) -> Self {
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, detail)
    }

    pub fn unprocessable(detail: impl Display) -> Self {
        Self::new(StatusCode::UNPROCESSABLE_ENTITY, detail)
    }

    pub fn unavailable(detail: impl Display) -> Self {
        Self { retry_after: Some(Duration::from_secs(1)), ..Self::new(StatusCode::SERVICE_UNAVAILABLE, detail) }
    }

    pub fn internal(detail: impl Display) -> Self {
        Self::new(StatusCode::INTERNAL_SERVER_ERROR, detail)
    }

    /// Says which part of the request the problem is in.
    pub fn within(self, place: impl Display) -> Self {
        Self::new(self.status, format_args!("{place}: {}", self.detail))
    }
}

impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let plain = |status| Self::new(status, &error);
        let problem = match &error {
            Error::Malformed(_) => plain(StatusCode::BAD_REQUEST),
            Error::Unverified(_) => plain(StatusCode::UNAUTHORIZED),
            Error::NotFound(_) => plain(StatusCode::NOT_FOUND),
            Error::Conflict(_) => plain(StatusCode::CONFLICT),
            Error::Expired(_) => plain(StatusCode::GONE),
            Error::TooLarge(_) => plain(StatusCode::PAYLOAD_TOO_LARGE),
            Error::Refused(_) | Error::Settings(_) => plain(StatusCode::UNPROCESSABLE_ENTITY),
            Error::Blocked { subscription, retry_after, .. } => Self {
                retry_after: Some(*retry_after),
                blocker: Some(subscription.clone()),
                ..plain(StatusCode::TOO_MANY_REQUESTS)
            },
            Error::Full(_) => plain(StatusCode::INSUFFICIENT_STORAGE),
            Error::Elsewhere { url, .. } => Self { owner: Some(url.clone()), ..Self::unavailable(&error) },
            Error::Unavailable(_) => Self::unavailable(&error),
            _ => Self::internal(&error),
        };
        Self { is_from_engine: true, ..problem }
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        let title = self.status.canonical_reason().unwrap_or_default();
        let document = Document { r#type: "about:blank", title, status: self.status.as_u16(), detail: &self.detail };
        let mut response = json_answer(self.status, &document).unwrap_or_else(|_| self.status.into_response());
        let headers = response.headers_mut();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static(PROBLEM_JSON));
        if let Some(wait) = self.retry_after {
            headers.insert(RETRY_AFTER, wait.as_secs().max(1).into());
        }
        if self.status == StatusCode::UNAUTHORIZED {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
