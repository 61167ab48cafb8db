use super::*;
use crate::stats::Blocker;

#[test]
fn rates_are_right_from_the_first_seconds() {
    let mut queue = Queue::new("1h", json!({}));
    queue.run(2, 2000, 1200);
    assert_eq!((queue.status().publish_rate, queue.status().finish_rate), (2000.0, 1200.0));
}

#[test]
fn a_backlog_found_at_the_start_is_no_traffic_and_no_alarm() {
    let mut queue = Queue::new("2m", json!({}));
    queue.publish(50_000);
    queue.now = queue.now + Duration::from_secs(30);
    for _ in 0..60 {
        assert_eq!(queue.status().seconds_until_loss, None);
        queue.run(1, 100, 1200);
        assert_eq!(queue.status().publish_rate, 100.0);
    }
    assert_eq!(queue.changes, []);
}

#[test]
fn a_seek_back_is_no_traffic_on_the_embedded_store_or_on_a_broker() {
    for backend in ["embedded", "kafka"] {
        let mut queue = Queue::new("1h", json!({}));
        Arc::get_mut(&mut queue.topic).unwrap().settings.backend = backend.into();
        queue.run(100, 100, 500);
        queue.waiting.extend((0..10_000).map(|_| queue.created_at));
        queue.run(10, 100, 500);
        assert_eq!(queue.status().publish_rate, 100.0, "{backend}");
        assert_eq!(queue.changes, []);
    }
}

#[test]
fn a_redrive_or_a_purge_is_neither_traffic_nor_progress() {
    let mut queue = Queue::new("1h", json!({}));
    queue.tally.dead = 2000;
    queue.run(5, 0, 0);
    (queue.tally.dead, queue.tally.discarded) = (0, 1000);
    queue.waiting.extend((0..1000).map(|_| queue.now));
    queue.run(2, 0, 0);
    assert_eq!((queue.status().publish_rate, queue.status().finish_rate), (0.0, 0.0));
}

#[test]
fn a_stopped_consumer_loses_at_the_first_deadline() {
    let mut queue = Queue::new("60s", json!({}));
    queue.run(100, 100, 500);
    queue.run(20, 100, 0);
    queue.assert_loss_in(40.0);
}

#[test]
fn a_slow_consumer_loses_when_the_oldest_event_has_aged_enough() {
    let mut queue = Queue::new("30s", json!({}));
    queue.run(100, 2000, 3000);
    for elapsed in (10..=70).step_by(10) {
        queue.run(10, 2000, 1200);
        queue.assert_loss_in(f64::from(75 - elapsed));
    }
    queue.run(10, 2000, 1200);
    assert!(queue.tally.lost > 0);
    assert_eq!(queue.status().seconds_until_loss, Some(0.0));
}

#[test]
fn a_burst_is_lost_only_if_it_cannot_be_drained_in_time() {
    for (retention, loss_at) in [("110s", None), ("90s", Some(90))] {
        let mut queue = Queue::new(retention, json!({}));
        queue.run(10, 80, 100);
        queue.publish(10_000);
        for elapsed in (10..=80).step_by(10) {
            queue.run(10, 80, 100);
            match loss_at {
                Some(at) => queue.assert_loss_in(f64::from(at - elapsed)),
                None => assert_eq!(queue.status().seconds_until_loss, None, "at {elapsed}"),
            }
        }
        queue.run(100, 80, 100);
        assert_eq!(queue.tally.lost > 0, loss_at.is_some());
    }
}

#[test]
fn a_stuck_key_is_lost_while_the_rest_flows_unless_its_attempts_end_first() {
    for (max_attempts, is_lost) in [(50, true), (4, false)] {
        let mut queue = Queue::new("5m", json!({"max_attempts": max_attempts}));
        let since = queue.now;
        queue.adjust = Box::new(move |stats| {
            let (id, value, error) = ("e".into(), "k".into(), "500".into());
            let feed = &mut stats.feeds[0];
            feed.blocker = Some(Blocker {
                id,
                value,
                attempts: 3,
                tries: 3,
                error,
                cause: None,
                status: None,
                waiting: 4,
                since,
                failed_at: since,
            });
            (feed.oldest_due, feed.first_deadline) = (Some(since), Some(since + Duration::from_secs(300)));
            feed.ledger.lag += 5;
            stats.ledger.lag += 5;
        });
        queue.run(20, 500, 1000);
        assert_eq!(queue.status().seconds_until_loss, is_lost.then_some(280.0));
        assert_eq!(queue.finding("poison-event").advice, [Advice::Park("e".into())]);
    }
}

#[test]
fn a_bound_is_forecast_only_if_it_drops() {
    let bounds = [json!({"max_backlog": 10_000}), json!({"max_backlog_bytes": "1MB"})];
    for bound in bounds {
        for (overflow, drops) in [("drop-oldest", true), ("drop-newest", true), ("block", false)] {
            let mut settings = bound.clone();
            settings["overflow"] = overflow.into();
            let mut queue = Queue::new("forever", settings);
            queue.run(20, 300, 200);
            assert_eq!(queue.status().seconds_until_loss, drops.then_some(80.0), "{bound} {overflow}");
        }
    }
}

#[test]
fn a_backlog_is_lost_when_its_subscription_expires() {
    let mut queue = Queue::new("forever", json!({"expire_after": "5m"}));
    queue.publish(3);
    queue.adjust = Box::new(|stats| stats.away = Duration::from_secs(200));
    queue.run(2, 0, 0);
    queue.assert_loss_in(100.0);
    assert_eq!(queue.codes(), ["loss-imminent", "consumer-absent", "expiring"]);
}

#[test]
fn a_brokers_limit_on_size_is_a_deadline_at_the_rate_of_publishing() {
    for (inflow, capacity, seconds) in [(100, 0, Some(50.0)), (100, 50, Some(100.0)), (100, 200, None), (0, 0, None)] {
        let mut queue = Queue::new("forever", json!({}));
        queue.publish(1);
        queue.adjust = Box::new(|stats| stats.feeds[0].broker_limit = crate::feed::BrokerLimit::Room(5000));
        queue.run(40, inflow, capacity);
        match seconds {
            Some(seconds) => {
                queue.assert_loss_in(seconds);
                assert!(queue.finding("loss-imminent").what.contains("retention.bytes"));
            }
            None => assert_eq!(queue.status().seconds_until_loss, None, "{inflow} in, {capacity} out"),
        }
        assert!(!queue.status().loss_unknown);
    }
}
