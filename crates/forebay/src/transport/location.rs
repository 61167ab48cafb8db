//! A URL, taken apart into where to connect and what to send there.

use std::path::{Path, PathBuf};

use base64::Engine;
use http::{HeaderValue, Uri};
use percent_encoding::percent_decode_str;
use url::{Host, Position, Url};

pub struct Location {
    pub(super) origin: OriginKey,
    pub(super) host_header: HeaderValue,
    pub(super) authorization: Option<HeaderValue>,
    pub(super) path: Uri,
}

/// All that makes a connection what it is. Locations that agree in it may share their connections.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct OriginKey {
    pub host: Host,
    pub port: u16,
    pub is_tls: bool,
    pub ca_file: Option<PathBuf>,
    pub is_restricted: bool,
}

impl Location {
    /// A user and password in `url` become basic authentication. `ca_file` adds to the system's authorities, and may
    /// hold the host's own certificate.
    pub fn new(url: &str, ca_file: Option<&Path>) -> Result<Self, String> {
        let url = Url::parse(url).map_err(|error| format!("not a URL: {error}"))?;
        let (Some(host), Some(port), "http" | "https") = (url.host(), url.port_or_known_default(), url.scheme()) else {
            return Err("the URL must begin with http:// or https://".into());
        };
        let is_tls = url.scheme() == "https";
        let ca_file = ca_file.filter(|_| is_tls).map(Into::into);
        let host_header = url[Position::BeforeHost..Position::AfterPort].parse();
        let path = url[Position::BeforePath..Position::AfterQuery].parse();
        Ok(Self {
            origin: OriginKey { host: host.to_owned(), port, is_tls, ca_file, is_restricted: false },
            host_header: host_header.map_err(|error| format!("the URL's host cannot be sent: {error}"))?,
            authorization: basic_authorization(&url),
            path: path.map_err(|error| format!("the URL's path cannot be sent: {error}"))?,
        })
    }

    /// Whether it may be reached only within [`Network::target_networks`](super::Network::target_networks).
    pub fn restricted(mut self, is_restricted: bool) -> Self {
        self.origin.is_restricted = is_restricted;
        self
    }

    pub fn path(&self) -> &Uri {
        &self.path
    }
}

fn basic_authorization(url: &Url) -> Option<HeaderValue> {
    if url.username().is_empty() && url.password().is_none() {
        return None;
    }
    let credentials: Vec<u8> =
        percent_decode_str(&format!("{}:{}", url.username(), url.password().unwrap_or_default())).collect();
    format!("Basic {}", base64::engine::general_purpose::STANDARD.encode(credentials)).parse().ok()
}
