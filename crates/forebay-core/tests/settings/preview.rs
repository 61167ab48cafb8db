use std::time::Duration;

use forebay_core::catalog::{BacklogSize, Catalog, Change, Difference, Effect, Records};
use forebay_core::settings::{BackendSettings, Config};
use forebay_core::time::Timestamp;
use serde_json::{Value, json};

use crate::{assert_mentions, on_t, table};

const BACKLOG: BacklogSize = BacklogSize { events: 50, bytes: 5000, age: Duration::from_secs(7200) };

/// `keys` may have `topic`, with the keys of `t`. The rest are those of `s`, which `null` leaves out of the file.
fn config(keys: &Value) -> Box<Config> {
    let mut config = Config::default();
    if keys.is_object() {
        let mut keys = on_t(keys.clone());
        config.topics.extend(keys.remove("topic").map(|topic| ("t".to_owned(), table(topic))));
        config.subscriptions.insert("s".into(), keys);
    }
    Box::new(config)
}

fn preview(earlier: &[Value], new: Value) -> Vec<Difference> {
    let mut catalog = Catalog::default();
    let plan = |catalog: &Catalog, change| catalog.plan(Timestamp::MIN, change, |_| None).unwrap();
    catalog.commit(&plan(&catalog, Change::Start(Box::default(), Records::default())));
    earlier.iter().for_each(|keys| catalog.commit(&plan(&catalog, Change::Reload(config(keys)))));
    catalog.preview(&plan(&catalog, Change::Reload(config(&new))), |_| Some(BACKLOG))
}

fn warnings(old: Value, new: Value) -> String {
    preview(&[old], new).into_iter().flat_map(|difference| difference.warnings).collect::<Vec<_>>().join("\n")
}

#[test]
fn each_change_that_drops_events_has_a_warning_and_its_undoing_has_none() {
    let loose = json!({"topic": {}});
    for (keys, words) in [
        (
            json!({"topic": {"retention": "1h"}}),
            "older than 1h are deleted, delivered or not; events that old are waiting for s",
        ),
        (json!({"topic": {"max_events": 10}}), "beyond the newest 10 events"),
        (json!({"topic": {"durability": "memory"}}), "a crash can lose"),
        (json!({"filter": "data.n > 1"}), "the new filter rejects"),
        (json!({"max_backlog_age": "1h"}), "its oldest has waited 2"),
        (json!({"max_backlog": 10, "overflow": "drop-newest"}), "it has 50 events now"),
        (json!({"max_backlog_bytes": "1KiB", "overflow": "drop-oldest"}), "beyond a backlog of 1KiB"),
        (json!({"profile": "debug"}), "discarded after 1 failed attempt"),
        (json!({"resume": "latest"}), "skips what piled up"),
        (json!({"expire_after": "1d"}), "its backlog is lost"),
    ] {
        assert_mentions(&warnings(loose.clone(), keys.clone()), &[words]);
        assert_eq!(warnings(keys.clone(), loose.clone()), "", "{keys}");
        assert_eq!(preview(std::slice::from_ref(&keys), keys.clone()), [], "{keys}");
    }
    assert_mentions(&warnings(json!({"topics": ["t", "u"]}), json!({})), &["no longer gets the new events of u"]);
}

#[test]
fn a_bound_that_blocks_drops_nothing_until_its_overflow_changes() {
    let (blocking, dropping) = (json!({"max_backlog": 99}), json!({"max_backlog": 99, "overflow": "drop-oldest"}));
    assert_eq!(warnings(json!({}), blocking.clone()), "");
    assert_eq!(warnings(blocking, dropping), "events beyond a backlog of 99 events are lost");
}

#[test]
fn a_subscription_is_added_orphaned_and_taken_back() {
    let effects = |earlier: &[Value], new| Vec::from_iter(preview(earlier, new).iter().map(|it| it.effect));
    assert_eq!(effects(&[], json!({})), [Effect::Add]);
    assert_eq!(effects(&[json!({})], Value::Null), [Effect::Orphan]);
    assert_eq!(effects(&[json!({}), Value::Null], Value::Null), []);
    assert_eq!(effects(&[json!({}), Value::Null], json!({})), [Effect::Add]);
}

#[test]
fn a_back_end_takes_a_new_password_only_if_nothing_else_changes() {
    let password = |old: &str, new: Value| {
        let new = BackendSettings::from_table("b", &table(new)).unwrap();
        BackendSettings::from_url(old).unwrap().new_password(&new).map(|secret| secret.expose().to_owned())
    };
    for scheme in ["postgres", "redis", "amqp"] {
        let url = |login: &str, host: &str| format!("{scheme}://{login}@{host}/1");
        let changed = |login, host| password(&url("u:old", "a"), json!({"url": url(login, host)}));
        assert_eq!(changed("u:n%40w+", "a").as_deref(), Some("n@w+"), "{scheme}");
        assert_eq!([changed("u:new", "b"), changed("v:new", "a"), changed("u", "a")], [None, None, None], "{scheme}");
    }
    assert_eq!(password("redis://:old@a", json!({"url": "redis://a", "password": "new"})).as_deref(), Some("new"));
    assert_eq!(password("redis://:old@a", json!({"url": "amqp://:new@a"})), None);

    let kafka = |host: &str, username: &str, password: Option<&str>| {
        let keys = json!({"url": format!("kafka://{host}"), "sasl.username": username, "sasl.password": password});
        BackendSettings::from_table("b", &table(keys)).unwrap()
    };
    let changed = |new| kafka("a", "u", Some("old")).new_password(&new).map(|secret| secret.expose().to_owned());
    assert_eq!(changed(kafka("a", "u", Some("new"))).as_deref(), Some("new"));
    let others = [kafka("b", "u", Some("new")), kafka("a", "v", Some("new")), kafka("a", "u", None)];
    assert_eq!(others.map(changed), [None, None, None]);
}
