//! The server's keys that say where pushes may go, and by what way.

use std::net::IpAddr;

use ipnet::IpNet;
use serde_json::Value;
use url::{Host, Url};

use super::kinds::{Kind, Parsed, texts};
use super::units::quote;
use super::{Secret, mask_url};
use crate::networks::TargetNetworks;

const ENTRIES_MAX: usize = 1000;

pub(super) struct Networks;

impl Kind for Networks {
    type Read = TargetNetworks;

    fn read(&self, value: &Value) -> Result<TargetNetworks, String> {
        TargetNetworks::new(texts(self, value, ENTRIES_MAX)?)
    }

    fn show(&self, networks: &TargetNetworks, _: Option<&str>) -> Value {
        networks.entries().collect()
    }

    fn takes(&self) -> String {
        "a list of CIDR ranges, addresses and the word \"public\"".into()
    }
}

pub(super) const PROXY: Parsed<Secret> =
    Parsed { takes: "an http URL", parse: parse_proxy, show: |proxy| mask_url(proxy.expose()) };

/// The error does not quote it, since it may hold a password.
fn parse_proxy(text: &str) -> Result<Secret, String> {
    let is_plain = |url: &Url| {
        let is_bare = url.path() == "/" && url.query().is_none() && url.fragment().is_none();
        url.scheme() == "http" && url.port() != Some(0) && is_bare
    };
    let url = Url::parse(text.trim()).ok().filter(is_plain);
    url.map(Secret::new).ok_or_else(|| {
        "expected a URL such as \"http://proxy.internal:3128\", with a user and password if it needs them, and no path"
            .into()
    })
}

pub(super) struct DirectHosts;

impl Kind for DirectHosts {
    type Read = Vec<String>;

    fn read(&self, value: &Value) -> Result<Vec<String>, String> {
        texts(self, value, ENTRIES_MAX)?.iter().map(|entry| parse_direct_host(entry)).collect()
    }

    fn show(&self, hosts: &Vec<String>, _: Option<&str>) -> Value {
        hosts.clone().into()
    }

    fn takes(&self) -> String {
        "a list of domains, addresses and CIDR ranges".into()
    }
}

/// Gives a name as a target's URL would have it.
fn parse_direct_host(text: &str) -> Result<String, String> {
    let bare = text.trim_start_matches('[').trim_end_matches(']');
    if text == "*" || bare.parse::<IpAddr>().is_ok() || bare.parse::<IpNet>().is_ok() {
        return Ok(bare.into());
    }
    let name = text.strip_prefix("*.").or_else(|| text.strip_prefix('.')).unwrap_or(text);
    match Host::parse(name) {
        Ok(Host::Domain(name)) if !name.contains(['*', ',']) => Ok(name),
        _ => Err(format!("{} is not a domain, an address or a CIDR range, without a scheme or a port", quote(text))),
    }
}
