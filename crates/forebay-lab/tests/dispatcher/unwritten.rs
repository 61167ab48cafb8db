//! A back end that goes on refusing some change, and fails its feed each time.

use std::collections::BTreeMap;

use forebay_core::dispatcher::{Outcome, Outgoing};
use forebay_core::feed::Change;
use forebay_core::settings::Mode;
use serde_json::json;

use crate::rig::{Rig, ids, rejected, seconds};

/// Runs for some seconds, with every fifth event failing. A push that is out is answered only after any request.
fn run(rig: &mut Rig, pushes: &mut BTreeMap<u64, u32>, is_refused: impl Fn(&Change) -> bool) {
    let mut out: Vec<Vec<Outgoing>> = Vec::new();
    for _ in 0..300 {
        rig.now = rig.now + seconds(1);
        rig.dispatcher.handle_time(rig.now);
        if let Some((_, request)) = rig.dispatcher.poll_request(rig.now) {
            if request.changes.iter().any(&is_refused) {
                rig.dispatcher.handle_failed(rig.now, 0, "refused".into());
                rig.dispatcher.handle_attached(rig.now, 0, rig.feed.attach(&rig.log));
            } else {
                rig.dispatcher.handle_response(rig.now, 0, rig.feed.exchange(&rig.log, request));
            }
        }
        for push in out.drain(..out.len().div_ceil(2)) {
            let outcome = if ids(&push)[0].is_multiple_of(5) { rejected() } else { Outcome::ACK };
            rig.dispatcher.handle_outcome(rig.now, push[0].ack_id..push[0].ack_id + 1, &outcome, None);
        }
        while let push @ [_, ..] = &*rig.dispatcher.poll_push(rig.now) {
            *pushes.entry(ids(push)[0]).or_default() += 1;
            out.push(push.to_vec());
        }
    }
}

#[test]
fn no_event_that_was_accepted_goes_out_again_whichever_change_is_refused() {
    let refusals: [fn(&Change) -> bool; 4] = [
        |_| true,
        |change| matches!(change, Change::Finish { .. }),
        |change| matches!(change, Change::Shelve(_) | Change::Rewrite { .. }),
        |change| matches!(change, Change::DeadLetter { .. }),
    ];
    for (index, is_refused) in refusals.into_iter().enumerate() {
        let (mut rig, mut pushes) = (Rig::new(Mode::Push, json!({"max_attempts": 2})), BTreeMap::new());
        rig.publish_plain(10);
        rig.publish_keyed("k", 10);
        run(&mut rig, &mut pushes, is_refused);
        if index == 3 {
            assert_eq!((rig.ledger().acked, rig.ledger().pending), (16, 4), "acks do not wait for dead letters");
            assert_eq!(rig.stats().feeds[0].letter_failure.as_ref().unwrap().reason, "refused");
        }
        run(&mut rig, &mut pushes, |_| false);
        assert_eq!((rig.ledger().acked, rig.ledger().dead, rig.ledger().received), (16, 4, 20), "refusal {index}");
        // A failure that comes while the feed is detached spends no attempt.
        let is_few = |(id, count): (&u64, &u32)| if id.is_multiple_of(5) { *count <= 4 } else { *count == 1 };
        assert!(pushes.iter().all(is_few), "refusal {index}: {pushes:?}");
    }
}
