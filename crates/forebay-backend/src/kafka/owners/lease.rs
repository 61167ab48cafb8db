//! A claim that has won, and renews itself.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use async_trait::async_trait;
use parking_lot::Mutex;

use super::Board;
use super::view::{ClaimNote, HOLD, Note};
use crate::{Error, Lease, Result};

/// The margin is for brokers' clocks that differ when the partition gets a new leader.
const VALID_FOR: Duration = HOLD.saturating_sub(Duration::from_secs(2));
const RENEW_EVERY: Duration = Duration::from_millis(1500);

pub(super) struct KafkaLease {
    board: Arc<Board>,
    key: String,
    note: Mutex<ClaimNote>,
    /// `None` once it has been found to have lapsed.
    valid_until: Mutex<Option<Instant>>,
    /// Each record repeats the whole note, so they go one at a time.
    writing: tokio::sync::Mutex<()>,
}

impl KafkaLease {
    /// For a claim whose first record was `sent` then.
    pub async fn start(board: Arc<Board>, key: String, note: ClaimNote, sent: Instant) -> Result<Arc<Self>> {
        let closed = board.cluster.closed.clone();
        let (note, valid_until) = (Mutex::new(note), Mutex::new(Some(sent + VALID_FOR)));
        let lease = Arc::new(Self { board, key, note, valid_until, writing: Default::default() });
        match lease.renew(|_| {}).await {
            Err(Error::Fenced) => return Err(lease.board.cluster.unavailable("confirm a claim", "it took too long")),
            other => other?,
        }
        tokio::spawn(closed.run_until_cancelled_owned(keep_renewing(Arc::downgrade(&lease))));
        Ok(lease)
    }

    /// Moves the end of a lease that is still valid, and says whether it is.
    fn extend(&self, until: Option<Instant>) -> bool {
        let mut valid_until = self.valid_until.lock();
        *valid_until = valid_until.filter(|end| Instant::now() < *end).map(|end| until.unwrap_or(end));
        valid_until.is_some()
    }

    async fn renew(&self, edit: impl FnOnce(&mut ClaimNote)) -> Result<()> {
        let _turn = self.writing.lock().await;
        let (sent, mut note) = (Instant::now(), self.note.lock().clone());
        if !self.is_valid() {
            return Err(Error::Fenced);
        }
        edit(&mut note);
        self.board.post(vec![(self.key.clone(), Some(Note::Claim(note.clone())))]).await?;
        *self.note.lock() = note;
        if self.extend(Some(sent + VALID_FOR)) { Ok(()) } else { Err(Error::Fenced) }
    }

    /// Tells the others not to wait. The record stays, since it carries the memo.
    async fn post_release(&self) {
        let _turn = self.writing.lock().await;
        let note = ClaimNote { released: true, ..self.note.lock().clone() };
        match self.board.post(vec![(self.key.clone(), Some(Note::Claim(note)))]).await {
            Ok(_) => self.note.lock().released = true,
            Err(error) => tracing::debug!("a lease is left to run out: {error}"),
        }
    }
}

async fn keep_renewing(lease: Weak<KafkaLease>) {
    loop {
        tokio::time::sleep(RENEW_EVERY).await;
        let Some(lease) = lease.upgrade().filter(|lease| !lease.note.lock().released) else { return };
        if lease.renew(|_| {}).await.is_err() && !lease.is_valid() {
            // A renewal that landed too late would keep everyone waiting for another hold.
            return lease.post_release().await;
        }
    }
}

#[async_trait]
impl Lease for KafkaLease {
    fn is_valid(&self) -> bool {
        self.extend(None)
    }

    fn epoch(&self) -> u64 {
        self.note.lock().epoch.map_or(0, i64::unsigned_abs)
    }

    fn memo(&self) -> Option<String> {
        self.note.lock().memo.clone()
    }

    async fn save_memo(&self, memo: Option<String>) -> Result<()> {
        self.renew(|note| note.memo = memo).await
    }

    async fn release(&self) {
        *self.valid_until.lock() = None;
        // Not worth holding up a shutdown for, since the claim runs out anyway.
        let _ = tokio::time::timeout(Duration::from_secs(3), self.post_release()).await;
    }
}
