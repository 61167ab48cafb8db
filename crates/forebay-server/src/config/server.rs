//! The keys of `[server]` that govern listening.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};

use forebay::{SettingError, Table};
use forebay_core::key;
use forebay_core::settings::key::{Key, apply, show};
use forebay_core::settings::kinds::{Flag, List, Optional, PATH, Parsed};
use forebay_core::settings::{EngineSettings, keys};
use url::Url;

use super::patterns::HostPatterns;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServerSettings {
    pub listen: SocketAddr,
    pub sources_listen: Option<SocketAddr>,
    pub data_dir: PathBuf,
    pub allow_anonymous: bool,
    pub tls: Option<TlsFiles>,
    /// Host globs; `None` allows any.
    pub allowed_targets: Option<Vec<String>>,
    /// Host globs.
    pub allowed_hosts: Vec<String>,
    pub advertise: Option<String>,
}

impl Default for ServerSettings {
    fn default() -> Self {
        Self {
            listen: (Ipv4Addr::LOCALHOST, 4710).into(),
            sources_listen: None,
            data_dir: "forebay-data".into(),
            allow_anonymous: false,
            tls: None,
            allowed_targets: None,
            allowed_hosts: Vec::new(),
            advertise: None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TlsFiles {
    pub cert: PathBuf,
    pub key: PathBuf,
}

/// `[server]` while it is read: the two halves of TLS come as separate keys.
#[derive(Default)]
pub struct ServerTable {
    settings: ServerSettings,
    tls_cert: Option<PathBuf>,
    tls_key: Option<PathBuf>,
}

const ADDRESS: Parsed<SocketAddr> =
    Parsed { takes: "an address and a port", parse: parse_listen, show: SocketAddr::to_string };
const HOST_GLOB: Parsed<String> = Parsed { takes: "a glob", parse: parse_host_glob, show: String::clone };
const ORIGIN: Parsed<String> = Parsed { takes: "an http or https URL", parse: parse_advertise, show: String::clone };

/// A reload does not change these.
pub(super) const KEYS_FIXED_AT_START: [&str; 4] = ["listen", "sources_listen", "data_dir", "advertise"];

#[rustfmt::skip]
pub static SERVER_KEYS: &[Key<ServerTable>] = &[
    key!("listen", settings.listen, ADDRESS, "127.0.0.1:4710",
        "Beyond loopback it needs a token, or `allow_anonymous`."),
    key!("sources_listen", settings.sources_listen, Optional(ADDRESS), "",
        "A further address that serves the routes of sources, and nothing else. It needs no token."),
    key!("data_dir", settings.data_dir, PATH, "forebay-data",
        "The embedded store's folder, for one server at a time."),
    key!("allow_anonymous", settings.allow_anonymous, Flag, "false",
        "Lets a server without tokens listen beyond loopback."),
    key!("tls_cert", tls_cert, Optional(PATH), "",
        "A PEM certificate chain. With `tls_key`, the server speaks HTTPS."),
    key!("tls_key", tls_key, Optional(PATH), "",
        "The certificate's private key, as PEM."),
    key!("allowed_targets", settings.allowed_targets, Optional(List(HOST_GLOB)), "",
        "Hosts that subscriptions made over HTTP may push to; `!` before one excludes it. By default, any."),
    key!("allowed_hosts", settings.allowed_hosts, List(HOST_GLOB), "",
        "Further host names by which a server without tokens may be reached."),
    key!("advertise", settings.advertise, Optional(ORIGIN), "",
        "The URL at which other Forebay servers reach this one. By default, `listen`."),
];

/// An IP address or `localhost`, and a port.
pub fn parse_listen(text: &str) -> Result<SocketAddr, String> {
    let address = text.trim().to_ascii_lowercase().replace("localhost:", "127.0.0.1:");
    address.parse().map_err(|_| format!("{text:?} is not an IP address and a port, such as \"127.0.0.1:4710\""))
}

fn parse_host_glob(text: &str) -> Result<String, String> {
    HostPatterns::new(&[text]).map(|_| text.into())
}

fn parse_advertise(text: &str) -> Result<String, String> {
    let is_plain = |url: &Url| {
        let is_bare = url.username().is_empty() && url.password().is_none() && url.query().is_none();
        matches!(url.scheme(), "http" | "https") && is_bare && url.fragment().is_none()
    };
    let url = Url::parse(text).ok().filter(is_plain);
    let url = url.ok_or("expected a URL such as \"http://10.0.0.5:4710\", without a password or a query")?;
    Ok(url.as_str().trim_end_matches('/').into())
}

/// Reads `[server]`: the keys of listening and those of the engine, and all of them as users write them.
pub(super) fn read_server(
    table: &Table,
    base_dir: &Path,
    errors: &mut Vec<SettingError>,
) -> (ServerSettings, EngineSettings, Table) {
    let (mut read, mut engine) = (ServerTable::default(), EngineSettings::default());
    let engine_names: Vec<_> = keys::ENGINE.iter().map(|key| key.name).collect();
    let engine_table = table.clone().into_iter().filter(|(key, _)| engine_names.contains(&key.as_str())).collect();
    errors.extend(apply(SERVER_KEYS, &engine_names, table, &["server"], &mut read));
    errors.extend(apply(keys::ENGINE, &[], &engine_table, &["server"], &mut engine));
    for (given, needed) in [("tls_cert", "tls_key"), ("tls_key", "tls_cert")] {
        if table.contains_key(given) && !table.contains_key(needed) {
            errors.push(SettingError::new(&["server", given], format!("HTTPS needs {needed} too")));
        }
    }

    if read.settings.sources_listen.is_some_and(|address| address == read.settings.listen && address.port() != 0) {
        errors.push(SettingError::new(&["server", "sources_listen"], "it needs another port than listen has"));
    }

    read.settings.data_dir = base_dir.join(&read.settings.data_dir);
    let mut shown = show(SERVER_KEYS, &read, |key| table.get(key));
    shown.extend(show(keys::ENGINE, &engine, |key| table.get(key)));
    if engine.max_memory.is_none() {
        shown.insert("max_memory".into(), forebay_core::settings::show_size(engine.memory_budget()).into());
    }
    let tls = read.tls_cert.zip(read.tls_key).map(|(cert, key)| TlsFiles { cert, key });
    (ServerSettings { tls, ..read.settings }, engine, shown)
}
