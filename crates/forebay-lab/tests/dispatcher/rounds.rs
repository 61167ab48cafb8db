//! What a server's rounds of ownership cost while nothing changes, and that they miss no change.

use std::cell::Cell;
use std::sync::Arc;

use forebay_core::ownership::{Action, ClaimAnswer, Ownership, Peer, Unchanged};
use forebay_core::time::Timestamp;

const QUIET: Unchanged = Unchanged { peers: true, leases: true };
const FREED: Unchanged = Unchanged { peers: true, leases: false };

struct Server {
    ownership: Ownership<()>,
    seconds: u32,
    /// What the other server offers.
    theirs: Vec<String>,
    announcements: usize,
    leases_checked: Cell<usize>,
}

impl Server {
    fn with(names: &[&str]) -> Self {
        let mut ownership = Ownership::new("me");
        names.iter().for_each(|name| ownership.add(Timestamp::MIN, &(*name).into(), true));
        Self { ownership, seconds: 0, theirs: Vec::new(), announcements: 0, leases_checked: Cell::new(0) }
    }

    fn now(&self) -> Timestamp {
        Timestamp::from_seconds(self.seconds)
    }

    /// Gives the subscriptions for which it decides on `wanted`.
    fn round(&mut self, unchanged: Unchanged, wanted: Action<()>) -> Vec<String> {
        self.seconds += 1;
        let peers = self.ownership.take_offer(unchanged).map(|ours| {
            self.announcements += 1;
            [("me", ours), ("other", self.theirs.clone())]
                .map(|(url, subscriptions)| Peer { url: url.into(), subscriptions })
        });
        let is_valid = |_: &()| {
            self.leases_checked.set(self.leases_checked.get() + 1);
            true
        };
        self.ownership.handle_round(self.now(), peers.as_ref().map(|peers| &peers[..]), unchanged, is_valid);
        let actions = std::iter::from_fn(|| self.ownership.poll_action());
        actions.filter(|(_, action)| *action == wanted).map(|(name, _)| name.to_string()).collect()
    }

    fn answer(&mut self, name: &str, answer: ClaimAnswer<()>) {
        self.ownership.handle_claim(self.now(), &Arc::from(name), answer);
    }
}

fn held() -> ClaimAnswer<()> {
    ClaimAnswer::Held(Some("other".into()))
}

#[test]
fn a_quiet_round_announces_nothing_and_claims_only_what_has_no_known_owner() {
    let mut server = Server::with(&["failed", "held", "mine", "unknown"]);
    assert_eq!(server.round(QUIET, Action::Claim).len(), 4);
    server.answer("held", held());
    server.answer("mine", ClaimAnswer::Granted(()));
    for _ in 0..10 {
        server.answer("failed", ClaimAnswer::Failed(Some("refused".into())));
        server.answer("unknown", ClaimAnswer::Held(None));
        assert_eq!(server.round(QUIET, Action::Claim), ["failed", "unknown"]);
    }
    assert_eq!((server.announcements, server.leases_checked.get()), (1, 0));
    assert_eq!(server.ownership.claim_problem(), Some("refused"));

    assert_eq!((server.round(FREED, Action::Claim), server.leases_checked.get()), (vec!["held".into()], 1));
    server.ownership.remove(&"mine".into());
    server.round(QUIET, Action::Claim);
    assert_eq!(server.announcements, 2);
}

#[test]
fn a_claim_that_a_release_may_have_overtaken_is_made_again_and_so_is_every_claim_each_minute() {
    let mut server = Server::with(&["s"]);
    assert_eq!(server.round(QUIET, Action::Claim), ["s"]);
    assert!(server.round(FREED, Action::Claim).is_empty());
    server.answer("s", held());
    assert_eq!(server.round(QUIET, Action::Claim), ["s"]);
    server.answer("s", held());
    assert_eq!((0..100).position(|_| !server.round(QUIET, Action::Claim).is_empty()), Some(58));
}

#[test]
fn a_hand_over_comes_due_through_quiet_rounds() {
    let mut server = Server::with(&["a", "b"]);
    server.round(QUIET, Action::Claim).iter().for_each(|name| server.answer(name, ClaimAnswer::Granted(())));
    server.theirs = vec!["a".into(), "b".into()];
    server.round(Unchanged { peers: false, leases: true }, Action::Drain);
    let drained = Vec::from_iter((0..15).map(|_| server.round(QUIET, Action::Drain).len()));
    assert_eq!((drained.iter().sum::<usize>(), drained[11], server.announcements), (1, 1, 2));
}
