//! Reaching a host through an HTTP proxy: by a tunnel, or by having it forward each request.

use std::time::Duration;

use bytes::Bytes;
use http::header::{HOST, PROXY_AUTHORIZATION};
use http::uri::{Authority, Scheme};
use http::{HeaderValue, Method, Request, StatusCode, Uri};
use http_body_util::{Empty, Full};
use hyper::client::conn::http1;
use hyper_util::client::proxy::matcher::Matcher;
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;
use url::Host;

use super::dialer::Dialer;
use super::{Location, Network, Resolver, TransportError};

pub struct Proxy {
    dialer: Dialer,
    authorization: Option<HeaderValue>,
    matcher: Matcher,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Passage {
    Tunnel,
    /// Proxies often allow tunnels only to port 443.
    TunnelOrForwarding,
    Forwarding,
}

/// What a request needs on a connection that ends at the proxy.
pub(super) struct Forwarding {
    authority: Authority,
    authorization: Option<HeaderValue>,
}

impl Proxy {
    /// `url` is an `http` URL, and `no_proxy` the domains, addresses and ranges that do without it.
    pub fn new(url: &str, no_proxy: &[String], resolver: Resolver) -> Result<Self, String> {
        let Location { origin, authorization, .. } = Location::new(url, None)?;
        let network = Network { resolver, ..Network::default() };
        // The matcher takes "*" for every name, but for no address.
        let direct = no_proxy.iter().map(|entry| if entry == "*" { "*,0.0.0.0/0,::/0" } else { entry.as_str() });
        // It is asked only whether, and never where. Given a URL that it cannot read, it would exempt every host.
        let matcher = Matcher::builder().all("http://proxy").no(direct.collect::<Vec<_>>().join(",")).build();
        Ok(Self { dialer: Dialer::new(&origin, None, &network), authorization, matcher })
    }

    pub(super) fn serves(&self, host: &Host) -> bool {
        let uri = Uri::try_from(format!("http://{}/", host.to_string().trim_end_matches('.')));
        uri.ok().is_none_or(|uri| self.matcher.intercept(&uri).is_some())
    }

    /// A way to `destination`, which is a host and a port.
    pub(super) async fn open(
        &self,
        destination: &str,
        passage: Passage,
        limit: Duration,
    ) -> Result<(TcpStream, Option<Forwarding>), String> {
        let authority =
            |text| Authority::try_from(text).map_err(|error| format!("a proxy cannot be asked for it: {error}"));
        if passage != Passage::Forwarding {
            let tunnel = self.tunnel(self.connect(limit).await?, authority(destination)?).await;
            match tunnel.map_err(|why| format!("the proxy gave no tunnel: {why}"))? {
                Ok(stream) => return Ok((stream, None)),
                Err(status) if passage == Passage::TunnelOrForwarding && refuses_tunnels(status) => {}
                Err(status) => return Err(format!("the proxy answered CONNECT with {status}")),
            }
        }
        let authority = authority(destination.strip_suffix(":80").unwrap_or(destination))?;
        let forwarding = Forwarding { authority, authorization: self.authorization.clone() };
        Ok((self.connect(limit).await?, Some(forwarding)))
    }

    async fn connect(&self, limit: Duration) -> Result<TcpStream, String> {
        self.dialer.open_stream(limit).await.map_err(|error| match error {
            TransportError::Connect(_, why) => format!("the proxy cannot be reached: {why}"),
            error => error.to_string(),
        })
    }

    /// The inner error is the proxy's refusal.
    async fn tunnel(&self, stream: TcpStream, to: Authority) -> Result<Result<TcpStream, StatusCode>, String> {
        let text = |error: hyper::Error| error.to_string();
        let mut request = Request::new(Empty::<Bytes>::new());
        request.headers_mut().extend(HeaderValue::from_str(to.as_str()).ok().map(|host| (HOST, host)));
        request.headers_mut().extend(self.authorization.clone().map(|login| (PROXY_AUTHORIZATION, login)));
        (*request.method_mut(), *request.uri_mut()) = (Method::CONNECT, to.into());
        let (mut sender, connection) =
            http1::Builder::new().title_case_headers(true).handshake(TokioIo::new(stream)).await.map_err(text)?;
        let asking = async {
            let response = sender.send_request(request).await.map_err(text)?;
            if !response.status().is_success() {
                return Ok(Err(response.status()));
            }
            // The client speaks first in both HTTP and TLS, so nothing has been read past the answer.
            let parts = hyper::upgrade::on(response).await.map_err(text)?.downcast::<TokioIo<TcpStream>>();
            parts.map(|parts| Ok(parts.io.into_inner())).map_err(|_| "its connection was not handed over".to_owned())
        };
        let driving = async {
            // Its failure reaches the request.
            let _ = connection.with_upgrades().await;
            std::future::pending().await
        };
        tokio::select! {
            answer = asking => answer,
            never = driving => never,
        }
    }
}

/// As a rule of its own, and not because the host is down or it wants a password.
fn refuses_tunnels(status: StatusCode) -> bool {
    matches!(status.as_u16(), 400 | 403 | 405 | 501)
}

impl Forwarding {
    pub fn address(&self, request: &mut Request<Full<Bytes>>) {
        let mut parts = request.uri().clone().into_parts();
        (parts.scheme, parts.authority) = (Some(Scheme::HTTP), Some(self.authority.clone()));
        if let Ok(uri) = Uri::from_parts(parts) {
            *request.uri_mut() = uri;
        }
        request.headers_mut().extend(self.authorization.clone().map(|login| (PROXY_AUTHORIZATION, login)));
    }
}
