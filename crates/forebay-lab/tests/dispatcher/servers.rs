use forebay_lab::faults::Sabotage;
use forebay_lab::faults::servers::{Coverage, simulate};

#[test]
fn a_subscription_has_one_owner_whatever_happens_to_the_servers() {
    let mut coverage = Coverage::default();
    for seed in 0..100 {
        simulate(seed, None, &mut coverage).unwrap_or_else(|violation| panic!("{violation}"));
    }
    let Coverage {
        handed_out,
        pauses,
        crashes,
        stops,
        lost_calls,
        lapses,
        fenced,
        hand_overs,
        hand_overs_put_off,
        splits,
    } = coverage;
    let counts =
        [handed_out, pauses, crashes, stops, lost_calls, lapses, fenced, hand_overs, hand_overs_put_off, splits];
    assert!(counts.iter().all(|count| *count > 5), "{coverage:?}");
}

#[test]
fn a_server_that_does_not_check_its_lease_is_caught() {
    let caught = (0..50).find_map(|seed| simulate(seed, Some(Sabotage::Lease), &mut Coverage::default()).err());
    let violation = caught.expect("it went unnoticed");
    assert!(violation.what.starts_with("lease:"), "{violation}");
}
