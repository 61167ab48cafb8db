//! What this server has seen pass through a topic. The broker keeps no such counts.

use forebay_core::event::Event;
use forebay_core::time::Timestamp;
use parking_lot::Mutex;

#[derive(Default)]
pub struct Activity(Mutex<Seen>);

#[derive(Clone, Copy, Default)]
pub struct Seen {
    pub appended: u64,
    pub received: u64,
    pub last_published_at: Option<Timestamp>,
}

impl Activity {
    pub fn seen(&self) -> Seen {
        *self.0.lock()
    }

    pub fn appended(&self, events: &[Event]) {
        self.0.lock().appended += events.len() as u64;
        self.published_at(events.last().map(|event| event.published_at));
    }

    /// A subscription has received this many events in all.
    pub fn saw(&self, received: u64) {
        let mut seen = self.0.lock();
        seen.received = seen.received.max(received);
    }

    pub fn published_at(&self, at: Option<Timestamp>) {
        let mut seen = self.0.lock();
        seen.last_published_at = seen.last_published_at.max(at);
    }
}
