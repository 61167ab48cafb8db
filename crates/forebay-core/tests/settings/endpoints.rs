//! Schedules, disabling, lists of secrets, and the attributes that are forwarded.

use std::time::Duration;

use forebay_core::catalog::{Catalog, Change, Diff, Keys, Refusal};
use forebay_core::settings::{OutageEnd, OutageTolerance, Rotation};
use forebay_core::time::Timestamp;

use super::*;

const HOOK: &str = "http://127.0.0.1:1/";
const SECRET: &str = "whsec_aHVudGVyMmh1bnRlcjJodW50ZXIyaHVudGVyMg==";

fn warnings(keys: Value) -> Vec<String> {
    let mut config = Config::default();
    config.subscriptions.insert("s".into(), on_t(keys));
    config.warnings().iter().map(ToString::to_string).collect()
}

#[test]
fn a_wrong_schedule_status_secret_or_glob_is_refused_by_its_key() {
    for (key, value, words) in [
        ("retry_schedule", json!([]), "max_attempts = 1"),
        ("retry_schedule", json!(["5s", "soon"]), "\"soon\" is not a duration"),
        ("retry_schedule", json!([5]), "not a duration"),
        ("retry_schedule", json!(["-1s"]), "not a duration"),
        ("retry_schedule", json!(["400d"]), "365d"),
        ("retry_schedule", json!([null]), "a list of"),
        ("retry_schedule", json!(vec!["1s"; 101]), "at most 100"),
        ("disable_after", json!("0s"), "from 1ms"),
        ("disable_on", json!([200]), "300 to 599"),
        ("disable_on", json!(["gone"]), "300 to 599"),
        ("signing_secret", json!([]), "at least one"),
        ("signing_secret", json!([SECRET, "hunter2"]), "item 2"),
        ("signing_secret", json!([SECRET, {"hunter2": 1}]), "secret and until"),
        ("signing_secret", json!([SECRET, {"secret": SECRET, "until": "hunter2"}]), "RFC 3339"),
        ("signing_secret", json!([{"secret": SECRET, "until": "2030-01-01T00:00:00Z"}]), "without an end"),
        ("signing_secret", json!(vec![SECRET; 11]), "at most 10"),
        ("forward_attributes", json!(["{a,b}"]), "wildcards"),
        ("forward_attributes", json!(["!"]), "not a glob"),
    ] {
        let refusal = refusal(json!({key: value}));
        assert_mentions(&refusal, &[&format!("subscriptions.s.{key}: "), words]);
        assert!(!refusal.contains("hunter2") && !refusal.contains(SECRET), "{refusal}");
    }
}

#[test]
fn a_schedule_and_the_keys_that_it_replaces_go_by_the_stronger_table() {
    let mut config = Config::default();
    config.default_subscription = table(json!({"retry_schedule": "60s, 24h"}));
    let shown = |keys| {
        let shown = subscription(&config, keys).shown;
        json!(["retry_schedule", "max_attempts", "retry_delay", "breaker_threshold"].map(|key| &shown[key]))
    };
    assert_eq!(shown(json!({})), json!([["60s", "24h"], 3, null, 0]));
    assert_eq!(shown(json!({"breaker_threshold": 4})), json!([["60s", "24h"], 3, null, 4]));
    assert_eq!(shown(json!({"breaker_reset": "5s"})), json!([["60s", "24h"], 3, null, 10]));
    assert_eq!(shown(json!({"max_attempts": 9})), json!([null, 9, "1s", 10]));
    assert_eq!(shown(json!({"retry_schedule": "none"})), json!([null, 6, "1s", 10]));
    assert_eq!(shown(json!({"retry_schedule": ["5s"], "max_attempts": 9})), json!([["5s"], 2, null, 0]));
    assert_eq!(shown(json!({"retry_schedule": ["5s"], "profile": "batch"})), json!([["5s"], 2, null, 0]));
}

#[test]
fn what_a_schedule_defeats_or_outlasts_is_warned_of() {
    assert_eq!(warnings(json!({"target": HOOK, "retry_schedule": ["5s", "2d"], "profile": "fast"})), [""; 0]);
    for (keys, words) in [
        (json!({"retry_schedule": ["5s"], "backoff": "linear"}), "s.backoff: has no effect, since retry_schedule"),
        (json!({"retry_schedule": ["3d", "5d"]}), "s.retry_schedule: 3 attempts take about 8 days, which is past"),
        (json!({"target": HOOK, "retry_schedule": ["5s"], "expire_after": "1d"}), "retry_schedule turns that off"),
        (json!({"disable_on": [410]}), "s.disable_on: has no effect without a target"),
    ] {
        let [warning] = warnings(keys).try_into().unwrap();
        assert_mentions(&warning, &[words]);
    }
}

#[test]
fn an_outage_lasts_as_long_as_the_schedule_unless_it_is_disabled_first() {
    let outage = |disable_after| {
        let keys = json!({"target": HOOK, "retry_schedule": ["1h", "2h"], "disable_after": disable_after});
        OutageTolerance::of(&subscription(&Config::default(), keys).settings, &[])
    };
    let spent = outage("5h");
    assert_eq!((spent.seconds, spent.limited_by), (Some(10_800.0), Some("retry_schedule")));
    assert_eq!(spent.then, Some(OutageEnd::Dead));
    assert_eq!(outage("2h").seconds, None);
    assert_mentions(&outage("2h").text, &["After 2h it is disabled"]);
}

#[test]
fn globs_choose_attributes() {
    let names = ["type", "Type", "types", "ce-id", "ce-", "internal-ce-id", "é"];
    for (globs, forwarded) in [
        (json!([]), ""),
        (json!(["type"]), "type Type"),
        (json!(["ce-*", "?"]), "ce-id ce- é"),
        (json!(["*e*id"]), "ce-id internal-ce-id"),
        (json!(["!*-*", "!type?"]), "type Type é"),
        (json!("!internal*, *id"), "ce-id"),
    ] {
        let chosen = subscription(&Config::default(), json!({"forward_attributes": globs})).settings.forward_attributes;
        let chosen = chosen.unwrap();
        assert_eq!(
            Vec::from_iter(names.into_iter().filter(|name| chosen.allows(name))).join(" "),
            forwarded,
            "{globs}"
        );
    }
}

#[test]
fn a_rotation_never_lengthens_an_overlap_and_drops_what_has_ended() {
    let mut catalog = Catalog::default();
    let mut ends_after = |second, change| -> Result<Vec<u64>, Refusal> {
        let diff = catalog.plan(Timestamp::from_seconds(second), change, |_| None)?;
        catalog.commit(&diff);
        let Diff::Set(updates) = diff else { panic!("not an update") };
        let definition = updates.subscriptions["s"].entry.definition.whole();
        let further = &definition.settings().further_signing_secrets;
        Ok(further.iter().map(|secret| secret.until.since(Timestamp::MIN).as_secs()).collect())
    };
    let set = |keys: Value| Change::SetSubscription("s".into(), Keys::Merge(on_t(keys).into()));
    let rotate =
        |until| Change::RotateSecret("s".into(), Rotation::new(&[1; 32], Timestamp::MIN + Duration::from_secs(until)));
    assert!(matches!(ends_after(0, rotate(9)), Err(Refusal::NotFound(_))));
    ends_after(0, set(json!({}))).unwrap();
    assert!(matches!(ends_after(0, rotate(9)), Err(Refusal::Conflict(_))));
    ends_after(0, set(json!({"target": HOOK}))).unwrap();

    assert_eq!(ends_after(1, rotate(10)), Ok(vec![]));
    assert_eq!(ends_after(2, rotate(10)), Ok(vec![10]));
    assert_eq!(ends_after(3, rotate(50)), Ok(vec![50, 10]));
    assert_eq!(ends_after(4, set(json!({"timeout": "5s"}))), Ok(vec![50, 10]));
    assert_eq!(ends_after(11, rotate(20)), Ok(vec![20, 20]));
    (0..7).for_each(|_| drop(ends_after(12, rotate(20)).unwrap()));
    assert!(matches!(ends_after(12, rotate(20)), Err(Refusal::Conflict(_))));
    assert_eq!(ends_after(13, rotate(13)), Ok(vec![]));
}
