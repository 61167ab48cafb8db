//! The repairs that a subscription's feeds have stored, as last seen. The `repair` layer runs them.

use std::collections::BTreeMap;
use std::sync::Arc;

use forebay_core::repair::Repair;
use parking_lot::Mutex;

type PartsByTopic = BTreeMap<Arc<str>, Arc<[Repair]>>;

/// Written only by whoever has the feed in hand, so it follows the feed's own order of changes.
#[derive(Clone, Default)]
pub(crate) struct RepairList(Arc<Mutex<PartsByTopic>>);

impl RepairList {
    pub fn set(&self, topic: &Arc<str>, parts: Arc<[Repair]>) {
        let mut by_topic = self.0.lock();
        by_topic.remove(topic);
        by_topic.extend((!parts.is_empty()).then(|| (topic.clone(), parts)));
    }

    pub fn has_any(&self) -> bool {
        !self.0.lock().is_empty()
    }

    /// Whether anyone has it beside the subscription's handle and its worker.
    pub(super) fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.0) > 2
    }

    pub fn of(&self, topic: &str) -> Option<Arc<[Repair]>> {
        self.0.lock().get(topic).cloned()
    }
}
