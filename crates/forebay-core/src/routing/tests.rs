use serde_json::json;

use super::*;
use crate::settings::Config;

const FIRST: LogPosition = LogPosition { seq: 1, bytes: 0 };

fn rule(customer: &str) -> Match {
    let own = json!({"topics": ["t"], "match": {"customer": customer}});
    Config::default().resolve_subscription("s", own.as_object().unwrap()).unwrap().settings.matching.unwrap()
}

/// Every event is ten bytes long.
#[derive(Default)]
struct Log(Vec<Arc<Event>>);

impl Log {
    fn add(&mut self, customer: usize) {
        let attributes = [("customer".to_owned(), customer.to_string())].into_iter().collect();
        self.0.push(Arc::new(Event { body: vec![0; 10].into(), attributes, ..Event::default() }));
    }

    fn position(seq: Seq) -> LogPosition {
        LogPosition { seq, bytes: (seq - 1) * 10 }
    }

    fn end(&self) -> LogPosition {
        Self::position(self.0.len() as u64 + 1)
    }

    fn answer(&self, router: &mut Router<()>, read: ScanRead, max: usize) -> Vec<MemberId> {
        let events = &self.0[read.from.seq as usize - 1..];
        router.handle_events(Timestamp::MIN, read, read.from, &events[..max.min(events.len())])
    }

    /// Returns how many events the scans read.
    fn scan_all(&self, router: &mut Router<()>) -> u64 {
        let mut read_events = 0;
        while let Some(read) = router.poll_head(self.end()).or_else(|| router.poll_behind()) {
            read_events += (read.until - read.from.seq).min(1000);
            self.answer(router, read, 1000);
        }
        read_events
    }
}

fn started() -> Router<()> {
    let mut router = Router::default();
    router.restart(FIRST);
    router
}

#[test]
fn every_member_reads_just_its_own_events_in_order_whatever_happens_meanwhile() {
    for seed in 0..200 {
        let (mut random, mut log, mut router) = (fastrand::Rng::with_seed(seed), Log::default(), started());
        let customers = random.usize(1..14);
        let ids: Vec<_> = (0..customers).map(|customer| router.add(&rule(&customer.to_string()), ())).collect();
        ids.iter().for_each(|id| router.place(*id, FIRST));
        let (mut cursors, mut stored, mut pending) = (vec![FIRST; customers], vec![FIRST; customers], None);
        let is_for = |log: &Log, seq: Seq, customer: usize| {
            log.0[seq as usize - 1].attributes["customer"] == customer.to_string()
        };
        let read = |log: &Log, router: &mut Router<()>, cursor: &mut LogPosition, customer: usize, max| {
            let route = router.route(ids[customer], router.through(ids[customer]).unwrap(), max);
            let expected = (cursor.seq..route.through.seq).filter(|seq| is_for(log, *seq, customer));
            assert_eq!(route.matches, expected.map(Log::position).collect::<Vec<_>>(), "seed {seed}");
            *cursor = route.through;
            router.handle_read(ids[customer], cursor.seq);
        };
        for _ in 0..300 {
            let customer = random.usize(..customers);
            match random.u8(..8) {
                0 | 1 => (0..random.u8(..9)).for_each(|_| log.add(random.usize(..=customers))),
                2 => pending = pending.or_else(|| router.poll_head(log.end())),
                3 => pending = pending.or_else(|| router.poll_behind()),
                4 => {
                    pending.take().into_iter().for_each(|read| drop(log.answer(&mut router, read, random.usize(1..30))))
                }
                5 => read(&log, &mut router, &mut cursors[customer], customer, random.usize(..4)),
                6 => {
                    if random.bool() {
                        stored[customer] = Log::position(random.u64(1..=log.end().seq));
                    }
                    cursors[customer] = stored[customer];
                    router.place(ids[customer], stored[customer]);
                }
                _ => {
                    let Some((from, to)) = router.stretch_to_store(ids[customer]) else { continue };
                    assert!(!(from..to.seq).any(|seq| is_for(&log, seq, customer)), "seed {seed}");
                    router.handle_stored(ids[customer], from, to);
                    (stored[customer], cursors[customer]) = (to, to);
                }
            }
            let unread = router.unread(ids[customer], cursors[customer]).unwrap();
            let through = router.through(ids[customer]).unwrap();
            let passed = (cursors[customer].seq..through.seq).filter(|seq| !is_for(&log, *seq, customer)).count();
            assert_eq!(unread.passed, passed as u64, "seed {seed}");
            assert_eq!(cursors[customer].seq + unread.passed + unread.events, through.seq.max(router.head().seq));
        }
        log.scan_all(&mut router);
        for (customer, cursor) in cursors.iter_mut().enumerate() {
            read(&log, &mut router, cursor, customer, usize::MAX);
            assert_eq!(*cursor, log.end(), "seed {seed}");
        }
        assert_eq!((router.all_matches, router.scans.len()), (0, 0));
    }
}

#[test]
fn members_that_start_behind_share_their_reading() {
    let (mut log, mut router) = (Log::default(), Router::default());
    (0..20_000).for_each(|n| log.add(n % 500));
    router.restart(log.end());
    let ids: Vec<_> = (0..500).map(|customer| router.add(&rule(&customer.to_string()), ())).collect();
    ids.iter().for_each(|id| router.place(*id, FIRST));
    assert_eq!(log.scan_all(&mut router), 20_000);
    assert_eq!(router.unread(ids[7], FIRST), Some(Unread { passed: 19_960, events: 40, bytes: 400 }));
}

#[test]
fn a_member_that_reads_nothing_holds_few_matches_and_holds_up_no_other() {
    let (mut log, mut router) = (Log::default(), started());
    let [slow, other] = ["0", "1"].map(|customer| router.add(&rule(customer), ()));
    [slow, other].into_iter().for_each(|id| router.place(id, FIRST));
    (0..MATCHES_MAX + 100).for_each(|_| log.add(0));
    log.add(1);
    log.scan_all(&mut router);
    assert_eq!((router.all_matches, router.has_matches(other)), (MATCHES_MAX + 1, true));

    let read_to = router.through(slow).unwrap();
    router.handle_read(slow, read_to.seq);
    log.scan_all(&mut router);
    assert_eq!(router.unread(slow, read_to), Some(Unread { passed: 1, events: 100, bytes: 1000 }));
}

#[test]
fn cursors_are_stored_when_they_are_far_behind_or_hold_old_events() {
    let (mut log, mut router) = (Log::default(), started());
    let ids = ["0", "1"].map(|customer| router.add(&rule(customer), ()));
    ids.into_iter().for_each(|id| router.place(id, FIRST));
    let (hour, at) = (Some(Duration::from_secs(3600)), Timestamp::from_seconds);
    (1..2 * SLACK_EVENTS).for_each(|_| log.add(2));
    log.scan_all(&mut router);
    assert!(router.cursors_to_store(at(1799), hour).is_empty());
    assert!(router.cursors_to_store(at(u32::MAX), None).is_empty());
    assert_eq!(router.cursors_to_store(at(1800), hour), ids);

    router.handle_stored(ids[0], 1, log.end());
    log.add(2);
    log.scan_all(&mut router);
    assert_eq!(router.cursors_to_store(at(1), None), [ids[1]]);
    assert!(router.cursors_to_store(at(1), None).is_empty());
}

#[test]
fn a_retired_member_judges_no_later_event() {
    let (mut log, mut router) = (Log::default(), started());
    let [placed, unplaced] = [(); 2].map(|()| router.add(&rule("1"), ()));
    router.place(placed, FIRST);
    [2, 1].into_iter().for_each(|customer| log.add(customer));
    log.scan_all(&mut router);
    let retired_at = log.end();
    [placed, unplaced].into_iter().for_each(|id| router.retire(id));
    router.place(unplaced, FIRST);
    router.handle_read(placed, retired_at.seq);

    [2, 1, 2].into_iter().for_each(|customer| log.add(customer));
    log.scan_all(&mut router);
    assert_eq!([placed, unplaced].map(|id| router.through(id)), [Some(retired_at), Some(FIRST)]);
    assert!(!router.has_matches(placed) && !router.has_matches(unplaced));
    assert!(router.all_cursors_to_store().is_empty());
    assert!(router.accepting(&log.0[1]).is_empty());
}

#[test]
fn events_that_cannot_be_read_are_unread_for_everyone() {
    let (mut log, mut router) = (Log::default(), started());
    let id = router.add(&rule("1"), ());
    router.place(id, FIRST);
    [2, 2, 1].into_iter().for_each(|customer| log.add(customer));
    router.handle_unreadable(log.end());
    assert_eq!(router.unread(id, FIRST), Some(Unread { passed: 0, events: 3, bytes: 30 }));
    log.scan_all(&mut router);
    assert_eq!(router.unread(id, FIRST), Some(Unread { passed: 2, events: 1, bytes: 10 }));
}
