//! The origins that a server's subscriptions push to. They share connections by origin, and one is kept only while it is
//! in use or has something to offer the next push. So nothing here belongs to a subscription, or lasts as long as one.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant, SystemTime};

use forebay_core::settings::{EngineSettings, Secret};
use parking_lot::Mutex;

use super::location::OriginKey;
use super::pool::Sockets;
use super::tls::{Tls, Trust};
use super::{Endpoint, Location, Network, Origin, Proxy};

const SWEEP_GAP: Duration = Duration::from_secs(5);
/// How long to remember which of a name's addresses have failed. It outlasts the default `max_retry_delay`.
const FAILURES_KEPT_FOR: Duration = Duration::from_secs(15 * 60);

/// Cheap to clone.
#[derive(Clone)]
pub struct Origins(Arc<Mutex<State>>);

struct State {
    sockets: Arc<Sockets>,
    network: Network,
    /// The `proxy` and `no_proxy` that the network has.
    proxy_settings: (Option<Secret>, Vec<String>),
    trusts: HashMap<PathBuf, (FileVersion, Trust)>,
    /// Each with the time of its last use.
    known: HashMap<OriginKey, (Arc<Origin>, Instant)>,
    has_sweeper: bool,
}

type FileVersion = Option<(SystemTime, u64)>;

fn version_of(file: &Path) -> FileVersion {
    let metadata = file.metadata().ok()?;
    Some((metadata.modified().ok()?, metadata.len()))
}

impl Origins {
    pub(super) fn new(sockets: Arc<Sockets>) -> Self {
        Self(Arc::new(Mutex::new(State {
            sockets,
            network: Network::default(),
            proxy_settings: Default::default(),
            trusts: HashMap::new(),
            known: HashMap::new(),
            has_sweeper: false,
        })))
    }

    /// After a change, no push goes on a connection from before it.
    pub(super) fn configure(&self, engine: &EngineSettings) {
        let (mut state, proxy_settings) = (self.0.lock(), (engine.proxy.clone(), engine.no_proxy.clone()));
        let is_same_networks = state.network.target_networks.as_deref() == engine.target_networks.as_ref();
        if is_same_networks && state.proxy_settings == proxy_settings {
            return;
        }
        let proxy = engine.proxy.as_ref().map(|url| {
            let proxy = Proxy::new(url.expose(), &engine.no_proxy, state.network.resolver.clone());
            Arc::new(proxy.expect("the configuration has been validated"))
        });
        (state.network.proxy, state.proxy_settings) = (proxy, proxy_settings);
        state.network.target_networks = engine.target_networks.clone().map(Arc::new);
        state.known.clear();
    }

    /// Checks that TLS can be used with it, and reads its file of authorities unless that is as it was last read.
    pub fn prepare(&self, location: &Location) -> Result<(), String> {
        let key = &location.origin;
        if let Some(file) = &key.ca_file {
            let version = version_of(file);
            if version.is_none() || self.0.lock().trusts.get(file).is_none_or(|(known, _)| *known != version) {
                let trust = Trust::new(Some(file))?;
                let mut state = self.0.lock();
                state.trusts.insert(file.clone(), (version, trust));
                state.known.retain(|other, _| other.ca_file != key.ca_file);
            }
        } else if key.is_tls {
            // The first use reads the system's authorities, which no push should wait for.
            Trust::new(None)?;
        }
        self.0.lock().tls(key).map(drop)
    }

    /// For one push, under the settings as they are now. The location has been [prepared](Self::prepare).
    pub fn endpoint(&self, location: &Arc<Location>) -> Result<Endpoint, String> {
        let (mut state, key, now) = (self.0.lock(), &location.origin, Instant::now());
        if let Some((origin, used_at)) = state.known.get_mut(key) {
            *used_at = now;
            return Ok(Endpoint { origin: origin.clone(), location: location.clone() });
        }
        let origin = Origin::new(key, state.tls(key)?, &state.network, Some(state.sockets.clone()));
        state.known.insert(key.clone(), (origin.clone(), now));
        if !state.has_sweeper
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            state.has_sweeper = true;
            runtime.spawn(sweep(Arc::downgrade(&self.0)));
        }
        Ok(Endpoint { origin, location: location.clone() })
    }
}

impl State {
    fn tls(&self, key: &OriginKey) -> Result<Option<Tls>, String> {
        let trust = || match key.ca_file.as_ref().and_then(|file| self.trusts.get(file)) {
            Some((_, trust)) => Ok(trust.clone()),
            None => Trust::new(key.ca_file.as_deref()),
        };
        key.is_tls.then(|| Tls::new(&key.host, trust()?)).transpose()
    }
}

/// Forgets the origins that are no longer of use, until there are none.
async fn sweep(state: Weak<Mutex<State>>) {
    loop {
        tokio::time::sleep(SWEEP_GAP).await;
        let Some(state) = state.upgrade() else { return };
        let mut state = state.lock();
        state.known.retain(|_, (origin, used_at)| {
            let has_learnt = origin.dialer.has_failed_addresses() && used_at.elapsed() < FAILURES_KEPT_FOR;
            Arc::strong_count(origin) > 1 || origin.pool.has_idle() || has_learnt
        });
        state.known.shrink_to_fit();
        state.has_sweeper = !state.known.is_empty();
        if !state.has_sweeper {
            return;
        }
    }
}
