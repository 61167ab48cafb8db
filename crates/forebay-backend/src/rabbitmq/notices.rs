//! What readers and topics have to say about the broker, for its findings.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use forebay_core::diagnosis::Hazard;
use parking_lot::Mutex;

/// Longer than the gap between two attachments, or two checks of a topic.
const LIFETIME: Duration = Duration::from_secs(5);
const SHOWN_MAX: usize = 3;

/// By subject. A notice lasts only while it is repeated.
#[derive(Default)]
pub struct Notices(Mutex<BTreeMap<String, (Instant, Hazard)>>);

impl Notices {
    pub fn repeat(&self, subject: String, notice: Hazard) {
        self.0.lock().insert(subject, (Instant::now(), notice));
    }

    /// The first few, as one.
    pub fn summary(&self) -> Option<Hazard> {
        let mut all = self.0.lock();
        all.retain(|_, (at, _)| at.elapsed() < LIFETIME);
        let mut summary = join(all.values().take(SHOWN_MAX).map(|(_, notice)| notice))?;
        if all.len() > SHOWN_MAX {
            summary.why += &format!(" There are {} more like these.", all.len() - SHOWN_MAX);
        }
        Some(summary)
    }
}

pub fn join<'a>(notices: impl IntoIterator<Item = &'a Hazard>) -> Option<Hazard> {
    let (whys, mut fixes): (Vec<&str>, Vec<&str>) = notices.into_iter().map(|it| (&*it.why, &*it.fix)).unzip();
    fixes.dedup();
    (!whys.is_empty()).then(|| Hazard { why: whys.join(" "), fix: fixes.join(" ") })
}
