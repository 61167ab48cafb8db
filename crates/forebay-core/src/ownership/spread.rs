//! The even division of subscriptions among servers.

use std::collections::HashMap;

use xxhash_rust::xxh3::xxh3_64;

use super::Peer;

/// Gives each subscription to the least loaded server that runs it, in the order of their names. Ties go by a hash of
/// both names, so every server finds the same answer, and a server that comes or goes moves few others.
/// Those that `stays_together` all go to one.
pub(super) fn spread(peers: &[Peer], stays_together: impl Fn(&str) -> bool) -> Vec<(&str, &str)> {
    let offers = peers.iter().flat_map(|peer| peer.subscriptions.iter().map(|name| (&**name, &*peer.url)));
    let mut offers = Vec::from_iter(offers);
    // Each list is in order already, so this only merges them.
    offers.sort_by_key(|(name, _)| *name);
    let (mut load, mut both) = (HashMap::<&str, usize>::new(), String::new());
    let mut owners = Vec::new();
    for offers in offers.chunk_by(|one, other| one.0 == other.0) {
        let chosen = match stays_together(offers[0].0) {
            true => offers.iter().min_by_key(|(_, url)| xxh3_64(url.as_bytes())),
            false => offers.iter().min_by_key(|(name, url)| {
                both.clear();
                both.extend([*name, " ", *url]);
                (load.get(url).copied(), xxh3_64(both.as_bytes()))
            }),
        };
        chosen.inspect(|(_, url)| *load.entry(url).or_default() += 1);
        owners.extend(chosen.copied());
    }
    owners
}
