//! A request that has been let in, as a handler sees it, and the answers that handlers give.

use std::sync::Arc;

use axum::body::Body;
use axum::response::Response;
use bytes::Bytes;
use http::header::{CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderValue, StatusCode};
use serde::Serialize;
use serde::de::{Deserialize, DeserializeOwned};

use super::{App, Problem, input};

pub type Answer = Result<Response, Problem>;

pub struct Call {
    pub app: Arc<App>,
    /// The topic or subscription in the path, if it has one; a valid name.
    pub name: String,
    /// The path's `{id}` or other parameter, if it has one.
    pub id: String,
    pub head: Parts,
    /// Empty unless the route takes a body.
    pub body: Bytes,
}

impl Call {
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Problem> {
        input::json(&self.body)
    }

    pub fn query<T: DeserializeOwned>(&self) -> Result<T, Problem> {
        input::query(&self.head.uri)
    }
}

pub fn json_answer(status: StatusCode, value: &impl Serialize) -> Answer {
    Ok(raw_json_answer(status, serde_json::to_vec(value).map_err(Problem::internal)?))
}

pub fn raw_json_answer(status: StatusCode, json: impl Into<Body>) -> Response {
    let mut response = Response::new(json.into());
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}
