//! Looks names up. The system's call blocks and cannot be cancelled, so on tokio's blocking pool a name server that
//! hangs would take the threads that the store needs. Here a name holds one thread, however many ask for it.
//!
//! Names that hang must not take the threads of the others either. So those that last answered quickly, those that were
//! slow and those that are new each have their own, and of the new ones a single domain gets only a part.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, ToSocketAddrs};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use xxhash_rust::xxh3::xxh3_64;

/// Names being looked up at once, by [`Pace`].
const LOOKUPS_MAX: [usize; 3] = [256, 128, 64];
const NEW_LOOKUPS_OF_A_DOMAIN_MAX: usize = 64;
const DOMAIN_GROUPS: usize = 256;
const SLOW: Duration = Duration::from_secs(1);
const PACE_SLOTS: usize = 1 << 18;

/// How a name's last lookup went.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Pace {
    Unknown,
    Quick,
    Slow,
}

/// A table of fixed size, in which a name may displace another. A slot has some of a name's hash, and its pace.
struct Paces(Vec<u16>);

impl Paces {
    fn slot_and_tag(name: &str) -> (usize, u16) {
        let hash = xxh3_64(name.as_bytes());
        (hash as usize % PACE_SLOTS, ((hash >> 50) as u16) << 2)
    }

    fn get(&self, name: &str) -> Pace {
        let (slot, tag) = Self::slot_and_tag(name);
        [Pace::Quick, Pace::Slow].into_iter().find(|pace| self.0[slot] == tag | *pace as u16).unwrap_or(Pace::Unknown)
    }

    fn set(&mut self, name: &str, pace: Pace) {
        let (slot, tag) = Self::slot_and_tag(name);
        self.0[slot] = tag | pace as u16;
    }
}

/// The last two labels.
fn domain_of(name: &str) -> &str {
    let name = name.trim_end_matches('.');
    name.rmatch_indices('.').nth(1).map_or(name, |(dot, _)| &name[dot + 1..])
}

type Found = Result<Vec<IpAddr>, String>;
type Lookup = dyn Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync;
type Pending = watch::Receiver<Option<Found>>;

/// Cheap to clone. It remembers no answer.
#[derive(Clone)]
pub struct Resolver(Arc<Shared>);

struct Shared {
    lookup: Box<Lookup>,
    threads: [Arc<Semaphore>; 3],
    /// By a hash of the domain.
    domains: Vec<Arc<Semaphore>>,
    paces: Mutex<Paces>,
    pending: Mutex<HashMap<String, Pending>>,
}

impl Resolver {
    /// `lookup` may block.
    pub fn new(lookup: impl Fn(&str) -> io::Result<Vec<IpAddr>> + Send + Sync + 'static) -> Self {
        let semaphore = |permits| Arc::new(Semaphore::new(permits));
        Self(Arc::new(Shared {
            lookup: Box::new(lookup),
            threads: LOOKUPS_MAX.map(semaphore),
            domains: (0..DOMAIN_GROUPS).map(|_| semaphore(NEW_LOOKUPS_OF_A_DOMAIN_MAX)).collect(),
            paces: Mutex::new(Paces(vec![0; PACE_SLOTS])),
            pending: Mutex::default(),
        }))
    }

    pub fn system() -> Self {
        static SYSTEM: LazyLock<Resolver> =
            LazyLock::new(|| Resolver::new(|name| Ok((name, 0).to_socket_addrs()?.map(|found| found.ip()).collect())));
        SYSTEM.clone()
    }

    pub(super) async fn resolve(&self, name: &str) -> Found {
        let under_way = self.0.pending.lock().get(name).cloned();
        let mut pending = match under_way {
            Some(pending) => pending,
            None => self.start(name, self.wait_for_thread(name).await?).map_err(|error| error.to_string())?,
        };
        let found = pending.wait_for(Option::is_some).await.ok().and_then(|found| found.clone());
        found.unwrap_or_else(|| Err("the lookup gave no answer".into()))
    }

    async fn wait_for_thread(&self, name: &str) -> Result<Vec<OwnedSemaphorePermit>, String> {
        let pace = self.0.paces.lock().get(name);
        let mut needed = vec![self.0.threads[pace as usize].clone()];
        if pace == Pace::Unknown {
            needed.insert(0, self.0.domains[xxh3_64(domain_of(name).as_bytes()) as usize % DOMAIN_GROUPS].clone());
        }
        let mut permits = Vec::new();
        for semaphore in needed {
            permits.push(semaphore.acquire_owned().await.map_err(|error| error.to_string())?);
        }
        Ok(permits)
    }

    fn start(&self, name: &str, thread: Vec<OwnedSemaphorePermit>) -> io::Result<Pending> {
        let mut all = self.0.pending.lock();
        if let Some(pending) = all.get(name) {
            return Ok(pending.clone());
        }
        let (sender, pending) = watch::channel(None);
        let (shared, own_name) = (self.0.clone(), name.to_owned());
        std::thread::Builder::new().name("forebay-lookup".into()).spawn(move || {
            let began = Instant::now();
            let found = (shared.lookup)(&own_name).map_err(|error| error.to_string());
            shared.paces.lock().set(&own_name, if began.elapsed() < SLOW { Pace::Quick } else { Pace::Slow });
            shared.pending.lock().remove(&own_name);
            sender.send_replace(Some(found));
            drop(thread);
        })?;
        all.insert(name.into(), pending.clone());
        Ok(pending)
    }
}
