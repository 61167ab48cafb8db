//! Who is let in: tokens, other sites' pages, foreign host names, and push targets.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::SystemTime;

use http::header::{AUTHORIZATION, HOST, ORIGIN};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use url::Url;

use super::Problem;
use super::caller::{Caller, Expiry, Grant};
use super::expiring::Claims;
use crate::config::patterns::HostPatterns;
use crate::config::{Loaded, Scopes, Token};

const ANOTHER_SITE: &str = "requests from another site's page are refused";
const FETCH_SITE: HeaderName = HeaderName::from_static("sec-fetch-site");
const FETCH_DEST: HeaderName = HeaderName::from_static("sec-fetch-dest");

/// What a route asks of a token, once the server has any. `admin` reaches everything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Public,
    AnyToken,
    /// `publish` covers the topic in the path.
    Publish,
    /// `consume` covers the subscription in the path.
    Consume,
    /// `manage` covers the subscription in the path, and `subscribe` and `match` the events that it takes.
    Manage,
    ConsumeOrManage,
    /// Or `manage`.
    ConsumeOrMonitor,
    /// `monitor`, or any `manage`: the handler leaves out what that does not cover.
    List,
    Monitor,
    Admin,
}

impl Access {
    pub(super) fn scopes(self) -> &'static str {
        match self {
            Self::Public => "nothing",
            Self::AnyToken => "any scope",
            Self::Publish => "`publish`",
            Self::Consume => "`consume`",
            Self::Manage => "`manage`",
            Self::ConsumeOrManage => "`consume` or `manage`",
            Self::ConsumeOrMonitor => "`consume`, `manage` or `monitor`",
            Self::List => "`monitor` or `manage`",
            Self::Monitor => "`monitor`",
            Self::Admin => "`admin`",
        }
    }

    pub(super) fn is_by_name(self) -> bool {
        matches!(self, Self::Publish | Self::Consume) || self.takes_manage()
    }

    /// Whether `manage` for the subscription in the path is enough.
    pub(super) fn takes_manage(self) -> bool {
        matches!(self, Self::Manage | Self::ConsumeOrManage | Self::ConsumeOrMonitor)
    }
}

/// The part of the configuration that requests are held to. A reload replaces it whole.
pub struct Policy {
    tokens: BTreeMap<String, Known>,
    hosts: HostPatterns,
    targets: Option<HostPatterns>,
    /// Where the files that a request names must be.
    pub(super) base_dir: PathBuf,
}

/// A token of the file.
struct Known {
    /// Digests are all of one length, so comparing them gives away nothing of the secret's.
    digest: [u8; 32],
    grant: Arc<Grant>,
}

impl Known {
    fn new(name: &str, token: &Token) -> Result<Self, String> {
        let grant = Arc::new(Grant::new(name.into(), token.scopes.clone(), None)?);
        Ok(Self { digest: Sha256::digest(token.secret.expose()).into(), grant })
    }
}

impl Policy {
    pub fn new(loaded: &Loaded) -> Result<Self, String> {
        let server = &loaded.server;
        let mut hosts = vec!["localhost".to_owned(), "*.localhost".to_owned()];
        hosts.extend(server.allowed_hosts.iter().cloned());
        hosts.extend(server.advertise.iter().filter_map(|url| Some(Url::parse(url).ok()?.domain()?.to_owned())));
        let known = |(name, token): (&String, &Token)| Known::new(name, token).map(|known| (name.clone(), known));
        Ok(Self {
            tokens: loaded.tokens.iter().map(known).collect::<Result<_, _>>()?,
            hosts: HostPatterns::new(&hosts).map_err(|error| format!("allowed_hosts: {error}"))?,
            targets: server.allowed_targets.as_deref().map(HostPatterns::new).transpose()?,
            base_dir: loaded.base_dir.clone(),
        })
    }

    pub fn is_open(&self) -> bool {
        self.tokens.is_empty()
    }

    /// Turns away what a browser was tricked into sending, and says who is calling.
    pub fn admit(&self, head: &Parts, access: Access) -> Result<Caller, Problem> {
        let headers = &head.headers;
        // A link from another site may open the console.
        let opens_page = access == Access::Public
            && head.method == Method::GET
            && headers.get(FETCH_DEST).is_some_and(|destination| destination == "document");
        if is_from_another_site(headers) && !opens_page {
            return Err(Problem::forbidden(ANOTHER_SITE));
        }
        if let Some(host) = headers.get(HOST).filter(|_| self.is_open()) {
            self.check_host(host)?;
        }
        Ok(self.caller(headers))
    }

    fn caller(&self, headers: &HeaderMap) -> Caller {
        if self.is_open() {
            return Caller::Anyone;
        }
        let Some(secret) = headers.get(AUTHORIZATION).and_then(bearer) else { return Caller::WithoutToken };
        match self.with_secret(secret) {
            Some(known) => Caller::Holder(known.grant.clone()),
            None => self.expiring(secret).unwrap_or(Caller::WithWrongToken),
        }
    }

    fn with_secret(&self, secret: &str) -> Option<&Known> {
        let digest: [u8; 32] = Sha256::digest(secret).into();
        self.tokens
            .values()
            .fold(None, |found, known| if known.digest.ct_eq(&digest).into() { Some(known) } else { found })
    }

    fn expiring(&self, secret: &str) -> Option<Caller> {
        let claims = Claims::verified(secret, |maker| Some(&self.tokens.get(maker)?.digest))?;
        if claims.expires_at <= SystemTime::now().into() {
            return Some(Caller::WithExpiredToken(claims.expires_at));
        }
        let mut errors = Vec::new();
        let scopes = Scopes::read(&claims.scopes, &[], &[], &mut errors);
        let expiry = Expiry { at: claims.expires_at, maker: self.tokens.get(&claims.maker)?.grant.clone() };
        let grant = Grant::new(claims.name(), scopes, Some(expiry)).ok().filter(|_| errors.is_empty())?;
        Some(Caller::Holder(Arc::new(grant)))
    }

    /// Signs with the token in `headers`, which a reload may just have withdrawn.
    pub(super) fn sign(&self, claims: &Claims, headers: &HeaderMap) -> Result<String, Problem> {
        let maker = headers.get(AUTHORIZATION).and_then(bearer).and_then(|secret| self.with_secret(secret));
        let withdrawn = || Problem::new(StatusCode::UNAUTHORIZED, "the token has just been withdrawn");
        Ok(claims.sign(&maker.ok_or_else(withdrawn)?.digest))
    }

    /// A page can point its own name at this address, and would then count as the same site.
    fn check_host(&self, host: &HeaderValue) -> Result<(), Problem> {
        let host = String::from_utf8_lossy(host.as_bytes());
        let name = without_port(&host);
        if name.parse::<IpAddr>().is_ok() || self.hosts.allows(name, None) {
            return Ok(());
        }
        Err(Problem::forbidden(format!(
            "a server without tokens does not answer to the name {name}; add it to allowed_hosts in [server]"
        )))
    }

    /// Holds the target of a subscription that is made over HTTP to `allowed_targets`.
    pub(super) fn check_target(&self, target: &str) -> Result<(), Problem> {
        let Some(allowed) = &self.targets else { return Ok(()) };
        let refusal = |cause| Problem::unprocessable(format!("target: {cause}"));
        // The same parser as the push client's, so the host that is checked is the one that is called.
        let url = Url::parse(target).map_err(|error| refusal(format!("not a URL: {error}")))?;
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        if allowed.allows(host, url.port_or_known_default()) {
            return Ok(());
        }
        let port = url.port().map(|port| format!(" on port {port}")).unwrap_or_default();
        Err(refusal(format!("the host {host}{port} is not among the server's allowed_targets")))
    }
}

pub(super) fn admit_webhook(head: &Parts) -> Result<Caller, Problem> {
    if is_from_another_site(&head.headers) { Err(Problem::forbidden(ANOTHER_SITE)) } else { Ok(Caller::WithoutToken) }
}

fn bearer(authorization: &HeaderValue) -> Option<&str> {
    let (scheme, secret) = authorization.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| secret.trim())
}

fn without_port(host: &str) -> &str {
    match host.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((ipv6, _)) => ipv6,
        None => host.split_once(':').map_or(host, |(name, _)| name),
    }
}

/// The browser's own word comes first, since a proxy may have changed `Host`. Programs send neither header.
fn is_from_another_site(headers: &HeaderMap) -> bool {
    if let Some(site) = headers.get(FETCH_SITE) {
        return site != "same-origin" && site != "none";
    }
    headers.get(ORIGIN).is_some_and(|origin| {
        let authority = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
        let host = headers.get(HOST).and_then(|host| host.to_str().ok());
        !authority.zip(host).is_some_and(|((_, authority), host)| authority.eq_ignore_ascii_case(host))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Draft;

    fn policy(change: impl FnOnce(&mut Loaded)) -> Policy {
        let mut loaded = Draft::default().load(&|_| None).unwrap();
        change(&mut loaded);
        Policy::new(&loaded).unwrap()
    }

    fn admits(policy: &Policy, access: Access, headers: &[(&str, &str)]) -> bool {
        let request =
            headers.iter().fold(http::Request::get("/"), |request, (name, value)| request.header(*name, *value));
        policy.admit(&request.body(()).unwrap().into_parts().0, access).is_ok()
    }

    #[test]
    fn an_open_server_answers_only_to_addresses_and_its_own_names() {
        let policy = policy(|loaded| {
            loaded.server.allowed_hosts = vec!["*.Internal.test".into(), "forebay:4710".into()];
            loaded.server.advertise = Some("http://node-1.test:4710".into());
        });
        let own = [
            "127.0.0.1:4710",
            "[::1]:80",
            "[::1]",
            "LOCALHOST:1",
            "localhost.",
            "a.internal.test",
            "forebay",
            "node-1.test",
        ];
        for host in own {
            assert!(admits(&policy, Access::Admin, &[("host", host)]), "{host}");
        }
        for host in ["shop.test", "localhost.shop.test:4710", "127.0.0.1.shop.test", "internal.test"] {
            assert!(!admits(&policy, Access::Public, &[("host", host)]), "{host}");
        }
    }

    #[test]
    fn another_sites_page_can_only_link_to_a_public_page() {
        let (policy, host) = (policy(|_| {}), ("host", "localhost:4710"));
        assert!(admits(&policy, Access::Admin, &[host, ("origin", "http://localhost:4710")]));
        assert!(admits(
            &policy,
            Access::Admin,
            &[host, ("origin", "https://proxy.test"), ("sec-fetch-site", "same-origin")]
        ));
        for foreign in [("origin", "http://localhost:3000"), ("origin", "null"), ("sec-fetch-site", "same-site")] {
            assert!(!admits(&policy, Access::Public, &[host, foreign]), "{foreign:?}");
        }
        let link = [host, ("sec-fetch-site", "cross-site"), ("sec-fetch-dest", "document")];
        assert!(admits(&policy, Access::Public, &link));
        assert!(!admits(&policy, Access::Admin, &link));
        assert!(!admits(
            &policy,
            Access::Public,
            &[host, ("sec-fetch-site", "cross-site"), ("sec-fetch-dest", "iframe")]
        ));
    }

    #[test]
    fn a_target_is_judged_by_the_host_that_would_be_called() {
        let allowed = ["*.shop.test", "127.0.0.1:8080", "::1"].map(String::from);
        let policy = policy(|loaded| loaded.server.allowed_targets = Some(allowed.into()));
        for target in ["https://API.shop.test:8443/hook", "http://127.0.0.1:8080/", "http://[::1]:9/"] {
            assert!(policy.check_target(target).is_ok(), "{target}");
        }
        let others = [
            "http://other.test/a.shop.test",
            "http://a.shop.test@other.test/",
            "http://other.test\\@a.shop.test/",
            "http://a.shop.test.other.test/",
            "http://127.0.0.1:8081/",
            "a.shop.test",
        ];
        for target in others {
            assert!(policy.check_target(target).is_err(), "{target}");
        }
    }

    #[test]
    fn an_empty_list_allows_no_target_and_no_list_allows_any() {
        assert!(policy(|loaded| loaded.server.allowed_targets = Some(vec![])).check_target("http://a.test").is_err());
        assert!(policy(|_| {}).check_target("http://a.test").is_ok());
    }
}
