//! What a topic may forget. Trimming takes only events that every subscription has finished; an event past its
//! deadline is first given up, and counted, by each dispatcher.

use crate::feed::Seq;
use crate::settings::SubscriptionSettings;

/// Positions in a topic's log, each meaning "events before this one".
#[derive(Clone, Copy, Debug)]
pub struct TrimBounds {
    /// Older than the topic's retention.
    pub past_retention: Seq,
    /// Beyond `max_events` or `max_bytes`, counting from the newest.
    pub over_caps: Seq,
    /// Finished by every subscription; `None` if the topic has none.
    pub finished: Option<Seq>,
}

/// The first event to keep.
pub fn trim_point(bounds: TrimBounds) -> Seq {
    match bounds.finished {
        Some(finished) => finished.min(bounds.past_retention.max(bounds.over_caps)),
        // The size caps keep everything for the first subscription to come.
        None => bounds.past_retention,
    }
}

/// A topic's cap on events: its own, or else the largest `history` of its subscriptions if each has one.
pub fn event_cap<'a>(
    max_events: Option<u64>,
    subscriptions: impl IntoIterator<Item = &'a SubscriptionSettings>,
) -> Option<u64> {
    max_events.or_else(|| history_cap(subscriptions.into_iter().map(|settings| settings.history)))
}

/// The largest `history`, if each is set.
pub(crate) fn history_cap(histories: impl IntoIterator<Item = Option<u64>>) -> Option<u64> {
    histories.into_iter().collect::<Option<Vec<u64>>>()?.into_iter().max()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_unfinished_is_trimmed() {
        assert_eq!(trim_point(TrimBounds { past_retention: 50, over_caps: 90, finished: Some(20) }), 20);
        assert_eq!(trim_point(TrimBounds { past_retention: 50, over_caps: 90, finished: Some(100) }), 90);
    }

    #[test]
    fn without_a_subscription_only_retention_trims() {
        assert_eq!(trim_point(TrimBounds { past_retention: 50, over_caps: 90, finished: None }), 50);
    }

    #[test]
    fn history_caps_a_topic_only_if_every_subscription_has_one() {
        let with = |history| SubscriptionSettings { history, ..SubscriptionSettings::default() };
        assert_eq!(event_cap(None, &[with(Some(10)), with(Some(500))]), Some(500));
        assert_eq!(event_cap(None, &[with(Some(10)), with(None)]), None);
        assert_eq!(event_cap(None, &[]), None);
        assert_eq!(event_cap(Some(7), &[with(Some(10))]), Some(7));
    }
}
