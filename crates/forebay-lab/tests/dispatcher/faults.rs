use forebay_lab::faults::{Coverage, Sabotage, simulate};

const RARE_SEEDS: [u64; 3] = [
    632,     // Two feeds that wait for retries share less memory than their lanes take.
    88_899,  // A probe is sought behind more retries than the memory holds.
    791_963, // A redriven event, from after the partitions grew, is ahead of events from before.
];

#[test]
fn no_seed_breaks_a_rule() {
    let mut coverage = Coverage::default();
    for seed in (0..500).chain(RARE_SEEDS) {
        coverage += simulate(seed, None, false).unwrap_or_else(|violation| panic!("{violation}"));
    }
    let Coverage { published, handed_out, crashes, seeks, dead, lost, shelved } = coverage;
    assert!(
        [published, handed_out, crashes, seeks, dead, lost, shelved].iter().all(|count| *count > 100),
        "{coverage:?}"
    );
}

#[test]
fn each_broken_rule_is_caught_by_its_own_check() {
    for (sabotage, check) in [(Sabotage::Sync, "ledger:"), (Sabotage::Order, "order:"), (Sabotage::Ledger, "ledger:")] {
        let caught = (0..200).find_map(|seed| simulate(seed, Some(sabotage), false).err());
        let violation = caught.unwrap_or_else(|| panic!("{sabotage:?} went unnoticed"));
        assert!(violation.what.starts_with(check), "{sabotage:?}: {violation}");
        assert!(violation.to_string().contains(&format!("--example faults -- {} 1", violation.seed)));
    }
}
