//! One HTTP request, on a connection of its own.

use std::path::{Path, PathBuf};

use bytes::Bytes;
use forebay::transport::Endpoint;
use http::{HeaderMap, HeaderName, HeaderValue};
use http_body_util::Full;
use serde_json::Value;

use super::{PATIENCE, RUNTIME};

#[must_use]
pub struct Request {
    origin: String,
    ca_file: Option<PathBuf>,
    request: http::Request<Full<Bytes>>,
}

impl Request {
    pub fn new(method: &str, origin: &str, path: &str) -> Self {
        let request = http::Request::builder().method(method).uri(path).body(Full::default()).unwrap();
        Self { origin: origin.into(), ca_file: None, request }
    }

    pub fn header(mut self, name: &str, value: impl AsRef<[u8]>) -> Self {
        let value = HeaderValue::from_bytes(value.as_ref()).unwrap();
        self.request.headers_mut().append(name.parse::<HeaderName>().unwrap(), value);
        self
    }

    pub fn token(self, secret: &str) -> Self {
        self.header("authorization", format!("Bearer {secret}"))
    }

    pub fn body(mut self, body: impl AsRef<[u8]>) -> Self {
        *self.request.body_mut() = Full::new(Bytes::copy_from_slice(body.as_ref()));
        self
    }

    pub fn json(self, body: Value) -> Self {
        self.header("content-type", "application/json").body(body.to_string())
    }

    pub fn trusting(self, ca_file: &Path) -> Self {
        Self { ca_file: Some(ca_file.into()), ..self }
    }

    pub fn try_send(self) -> Result<Reply, Box<dyn std::error::Error>> {
        let endpoint = Endpoint::new(&self.origin, self.ca_file.as_deref())?;
        let exchange = async {
            let mut answer = endpoint.send(self.request).await?;
            let body = answer.bytes(usize::MAX).await?.to_vec();
            Ok(Reply { status: answer.status.as_u16(), headers: answer.headers.clone(), body })
        };
        RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, exchange).await? })
    }

    #[track_caller]
    pub fn send(self) -> Reply {
        self.try_send().unwrap()
    }

    /// The JSON of an answer that must be 2xx; `null` if it has no body.
    #[track_caller]
    pub fn ok(self) -> Value {
        let reply = self.send();
        assert!((200..300).contains(&reply.status), "{}: {}", reply.status, reply.text());
        if reply.body.is_empty() { Value::Null } else { reply.json() }
    }

    /// The `detail` of an answer that must be a problem document with this status.
    #[track_caller]
    pub fn refused(self, status: u16) -> String {
        let reply = self.send();
        assert_eq!(reply.status, status, "{}", reply.text());
        assert_eq!(reply.header("content-type"), "application/problem+json");
        assert_eq!(reply.json()["status"], status);
        reply.json()["detail"].as_str().unwrap().to_owned()
    }
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Vec<u8>,
}

impl Reply {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.body).into()
    }

    /// Empty if there is none.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }
}
