//! What keeps a topic's events from its subscriptions or from the forecast, for findings.

use std::time::{Duration, Instant};

use forebay_core::diagnosis::TopicCondition;
use forebay_core::time::Timestamp;

use super::{Log, TopicInfo};
use crate::clock;
use crate::kafka::damage::Damage;

/// A feed says again at each tick that it is stuck.
const UNREADABLE_FOR: Duration = Duration::from_secs(2);

/// What the topic's feeds have met.
#[derive(Default)]
pub(super) struct Reported {
    damage: Option<TopicCondition>,
    unreadable: Option<(Instant, TopicCondition)>,
}

impl Log {
    pub fn report_damage(&self, Damage { partition, offsets, reason }: Damage) {
        let (partition, first, last) =
            (partition.unsigned_abs(), offsets.start.unsigned_abs(), offsets.end.abs_diff(1));
        self.reported.lock().damage =
            Some(TopicCondition::Damaged { partition, first, last, reason, at: clock::now() });
    }

    pub fn report_unreadable(&self, partition: i32, offset: i64, since: Timestamp) {
        let (partition, offset) = (partition.unsigned_abs(), offset.unsigned_abs());
        self.reported.lock().unreadable =
            Some((Instant::now(), TopicCondition::Unreadable { partition, offset, since }));
    }

    pub fn conditions(&self, info: &TopicInfo) -> Vec<TopicCondition> {
        let held = info.held_since.iter().zip(0..).filter_map(|(since, partition)| Some(((*since)?, partition))).min();
        let reported = self.reported.lock();
        let conditions = [
            info.config.is_hidden.then_some(TopicCondition::SettingsHidden),
            held.map(|(since, partition)| TopicCondition::OpenTransaction { partition, since }),
            reported.unreadable.clone().filter(|(at, _)| at.elapsed() < UNREADABLE_FOR).map(|(_, it)| it),
            reported.damage.clone(),
        ];
        conditions.into_iter().flatten().collect()
    }
}
