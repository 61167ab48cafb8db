//! `match`, and the index of many.

use std::collections::BTreeMap;

use fastrand::Rng;
use forebay_core::event::Event;
use forebay_core::matching::{CONDITIONS_MAX, Match, MatchIndex, TEXT_BYTES_MAX, VALUES_MAX};
use forebay_core::settings::Config;
use serde_json::{Value, json};

use crate::{assert_mentions, on_t, refusal, subscription};

fn rule(table: Value) -> Match {
    Match::from_value(&table).unwrap()
}

fn event<'a>(attributes: impl IntoIterator<Item = (&'a str, &'a str)>) -> Event {
    let mut event = Event::default();
    event.attributes = attributes.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
    event
}

#[test]
fn every_attribute_must_have_one_of_its_values() {
    let rule = rule(json!({"Customer": 42, "type": ["order.*", "a*b", ""], "region": "*"}));
    for (customer, kind, is_accepted) in [
        ("42", "order.paid", true),
        ("42", "order.", true),
        ("42", "a*b", true),
        ("42", "", true),
        ("42", "order", false),
        ("42", "Order.paid", false),
        ("42", "aXb", false),
        ("420", "order.paid", false),
    ] {
        let event = event([("CUSTOMER", customer), ("type", kind), ("region", ""), ("other", "x")]);
        assert_eq!(rule.accepts(&event), is_accepted, "{customer} {kind}");
    }
    assert!(!rule.accepts(&event([("customer", "42"), ("type", "order.paid")])));
    assert_eq!(size_of::<Option<Match>>(), size_of::<usize>());
}

#[test]
fn a_match_is_shown_as_written_and_none_lifts_a_default() {
    let (mut config, written) = (Config::default(), json!({"customer": "42", "type": ["order.*"]}));
    config.default_subscription.insert("match".into(), written.clone());
    assert_eq!(subscription(&config, json!({})).shown["match"], written);
    assert_eq!(subscription(&config, json!({"match": {"A": true}})).shown["match"], json!({"a": "true"}));
    assert_eq!(subscription(&config, json!({"match": "none"})).settings.matching, None);
}

#[test]
fn a_wrong_match_is_refused_with_its_fault() {
    let many_attributes = Value::Object((0..=CONDITIONS_MAX).map(|n| (n.to_string(), "x".into())).collect());
    for (table, fault) in [
        (json!("customer == 42"), "a table of attributes"),
        (json!({}), "1 to 16 attributes, not 0"),
        (many_attributes, "not 17"),
        (json!({"type": []}), "empty list"),
        (json!({"type": null}), "text in quotes"),
        (json!({"type": 1.5}), "text in quotes"),
        (json!({"type": [["a"]]}), "text in quotes"),
        (json!({"type": {"a": "b"}}), "text in quotes"),
        (json!({"type": "a\tb"}), "control characters"),
        (json!({"type": "x".repeat(TEXT_BYTES_MAX + 1)}), "at most 256 bytes"),
        (json!({"type": vec!["x"; VALUES_MAX], "other": "x"}), "at most 1000 values"),
        (json!({"": "a"}), "needs a name"),
        (json!({"Type": "a", "type": "b"}), "named twice"),
    ] {
        assert_mentions(&refusal(json!({"match": table})), &["subscriptions.s.match", fault]);
    }
}

#[test]
fn a_match_that_is_written_like_a_filter_or_a_glob_is_warned_of() {
    let warnings = |table: Value| {
        let mut config = Config::default();
        config.subscriptions.insert("s".into(), on_t(json!({"match": table})));
        config.warnings().iter().map(ToString::to_string).collect::<String>()
    };
    assert_mentions(&warnings(json!({"attributes.type": "a"})), &["s.match", "write \"type\" alone"]);
    assert_mentions(&warnings(json!({"data.type": "a"})), &["s.match", "only a filter"]);
    assert_mentions(&warnings(json!({"type": "*.paid"})), &["s.match", "only a final *"]);
    assert_eq!(warnings(json!({"type": ["order.*", "*"]})), "");
}

#[test]
fn the_index_finds_what_the_rules_accept_through_any_inserts_and_removals() {
    const NAMES: [&str; 4] = ["a", "b", "c", "d"];
    let text = |random: &mut Rng| String::from_iter((0..random.usize(..3)).map(|_| ['x', 'é'][random.usize(..2)]));
    let mut accepted = 0;
    for seed in 0..20 {
        let (mut random, mut index, mut rules) = (Rng::with_seed(seed), MatchIndex::default(), BTreeMap::new());
        for _ in 0..400 {
            let id = random.u32(..150);
            if random.u8(..4) == 0 {
                index.remove(id);
                rules.remove(&id);
            } else {
                let condition = |_| {
                    let (name, count) = (NAMES[random.usize(..4)], random.usize(1..4));
                    let values = (0..count).map(|_| text(&mut random) + ["", "", "*"][random.usize(..3)]);
                    (name.to_owned(), Value::from_iter(values))
                };
                let new = rule(Value::Object((0..=seed % 4).map(condition).collect()));
                index.insert(id, &new);
                rules.insert(id, new);
            }
            assert_eq!(index.rule(id), rules.get(&id));
            let values = ["a", "b", "C", "d"].map(|name| (name, text(&mut random)));
            let event = event(values.iter().filter(|_| random.u8(..8) > 0).map(|(name, value)| (*name, &**value)));
            let expected = rules.iter().filter(|(_, rule)| rule.accepts(&event)).map(|(id, _)| *id);
            let mut found = vec![7, 7];
            index.find(&event, &mut found);
            assert_eq!(found, Vec::from_iter([7, 7].into_iter().chain(expected)), "seed {seed}");
            accepted += found.len() - 2;
        }
        rules.keys().for_each(|id| index.remove(*id));
        assert_eq!(index.candidates(&event(NAMES.map(|name| (name, "x")))), [0; 0], "seed {seed}");
    }
    assert!(accepted > 10_000, "{accepted}");
}

#[test]
fn a_lookup_tries_few_rules_whichever_attribute_tells_them_apart() {
    let shapes: [fn(u32) -> Value; 5] = [
        |n| json!({"customer": n, "type": ["order.*"]}),
        |n| json!({"a": "shared", "type": "order.paid", "zone": format!("{n}/*")}),
        |n| json!({"customer": [n, n + 100_000], "type": ["order.paid", "refund.*", "x", "y"]}),
        |n| json!({"row": n / 50, "column": n % 50}),
        |n| json!({format!("has-{n}"): "*", "a": "shared"}),
    ];
    let attributes = [("customer", "1234"), ("type", "order.paid"), ("a", "shared"), ("zone", "1234/x")];
    let event = event(attributes.into_iter().chain([("row", "24"), ("column", "34"), ("has-1234", "")]));
    for shape in shapes {
        let (mut index, mut found) = (MatchIndex::default(), Vec::new());
        (0..2500).for_each(|n| index.insert(n, &rule(shape(n))));
        index.find(&event, &mut found);
        assert_eq!(found, [1234]);
        assert!(index.candidates(&event).len() <= 16, "{} of {}", index.candidates(&event).len(), shape(0));
    }
}
