use forebay_core::capability::BackendKind;
use forebay_core::catalog::{Catalog, Change, Diff, Keys, Records, Refusal, StoredChanges, Updates};
use forebay_core::settings::{BackendSettings, Config, Secret, Table};
use forebay_core::time::Timestamp;
use serde_json::{Value, json};

fn table(value: Value) -> Table {
    value.as_object().unwrap().clone()
}

fn apply(catalog: &mut Catalog, second: u32, change: Change) -> Result<Diff, Refusal> {
    catalog.plan(Timestamp::from_seconds(second), change, |_| Some(6)).inspect(|diff| catalog.commit(diff))
}

fn updates(diff: Result<Diff, Refusal>) -> Updates {
    let Diff::Set(updates) = diff.unwrap() else { panic!("not an update") };
    updates
}

fn set(name: &str, keys: Value) -> Change {
    Change::SetSubscription(name.into(), Keys::Replace(keys))
}

fn refusal(diff: Result<Diff, Refusal>) -> String {
    format!("{:?}", diff.unwrap_err())
}

fn on_redis(subscriptions: Value) -> Box<Config> {
    let mut config = Config::default();
    config.backends.insert("r".into(), BackendSettings::new(BackendKind::Redis, Secret::new("redis://127.0.0.1")));
    config.default_topic = table(json!({"backend": "r"}));
    config.subscriptions = table(subscriptions).into_iter().map(|(name, keys)| (name, table(keys))).collect();
    Box::new(config)
}

#[test]
fn a_diff_names_only_what_the_change_touches() {
    let mut catalog = Catalog::default();
    let first = updates(apply(&mut catalog, 1, set("a", json!({"topics": ["t"]}))));
    assert_eq!((first.topics.len(), first.subscriptions.len()), (1, 1));
    let second = updates(apply(&mut catalog, 2, set("b", json!({"topics": ["t"]}))));
    assert!(second.topics.is_empty() && second.subscriptions.keys().eq([&"b".into()]));
    let changed =
        updates(apply(&mut catalog, 3, Change::SetTopic("t".into(), Keys::Merge(json!({"retention": "1d"})))));
    assert!(changed.subscriptions.is_empty());
    assert_eq!(changed.topics["t"].entry.record.as_ref().unwrap().created_at, Timestamp::from_seconds(1));
}

#[test]
fn planning_changes_nothing() {
    let catalog = Catalog::default();
    catalog.plan(Timestamp::MIN, set("a", json!({"topics": ["t"]})), |_| None).unwrap();
    assert!(catalog.topic("t").is_none());
}

#[test]
fn a_topics_usage_follows_its_subscriptions_as_they_come_and_go() {
    let mut catalog = Catalog::default();
    let usage = |catalog: &Catalog| {
        let usage = catalog.usage("t");
        (usage.subscribed_at.map(|at| at.as_millis() / 1000), usage.event_cap)
    };
    apply(&mut catalog, 1, set("a", json!({"topics": ["t"], "history": 10}))).unwrap();
    apply(&mut catalog, 2, set("b", json!({"topics": ["t"], "history": 500}))).unwrap();
    assert_eq!(usage(&catalog), (Some(1), Some(500)));
    apply(&mut catalog, 3, set("c", json!({"topics": ["t"]}))).unwrap();
    assert_eq!(usage(&catalog), (Some(1), None));
    apply(&mut catalog, 4, set("c", json!({"topics": ["other"]}))).unwrap();
    apply(&mut catalog, 5, Change::DeleteSubscription("a".into())).unwrap();
    assert_eq!(usage(&catalog), (Some(2), Some(500)));
    assert!(catalog.subscriptions_with_feed("t").eq(["b", "c"]));
}

#[test]
fn a_loop_of_dead_letters_is_refused_however_long_it_is() {
    let mut catalog = Catalog::default();
    let link = |from: u32, to: u32| {
        set(&format!("s{from}"), json!({"topics": [format!("t{from}")], "dead_letter_topic": format!("t{to}")}))
    };
    (0..5).for_each(|n| drop(apply(&mut catalog, 1, link(n, n + 1)).unwrap()));
    assert!(refusal(apply(&mut catalog, 1, link(5, 0))).contains("would loop"));
    apply(&mut catalog, 1, Change::DeleteSubscription("s2".into())).unwrap();
    apply(&mut catalog, 1, link(5, 0)).unwrap();
}

#[test]
fn a_group_serves_one_subscription_and_an_orphan_gives_way_only_to_the_file() {
    let mut catalog = Catalog::default();
    let reader = json!({"topics": ["t"], "group": "g"});
    apply(&mut catalog, 1, Change::Start(on_redis(json!({"old": reader})), Records::default())).unwrap();
    assert!(refusal(apply(&mut catalog, 1, set("new", reader.clone()))).contains("old has it"));
    apply(&mut catalog, 1, Change::Reload(on_redis(json!({})))).unwrap();
    assert!(refusal(apply(&mut catalog, 1, set("new", reader.clone()))).contains("can serve one subscription"));

    let renamed = updates(apply(&mut catalog, 1, Change::Reload(on_redis(json!({"new": reader})))));
    assert_eq!(
        (renamed.subscriptions["old"].entry.topics().count(), renamed.subscriptions["new"].entry.topics().count()),
        (0, 1)
    );
    assert!(catalog.subscriptions_with_feed("t").eq(["new"]));
}

#[test]
fn a_deleted_topic_keeps_an_entry_only_while_a_subscription_has_a_feed_on_it() {
    let mut catalog = Catalog::default();
    apply(&mut catalog, 1, set("a", json!({"topics": ["read"]}))).unwrap();
    apply(&mut catalog, 1, Change::EnsureTopic("unread".into())).unwrap();
    for topic in ["read", "unread"] {
        apply(&mut catalog, 1, Change::DeleteTopic(topic.into())).unwrap();
        assert!(matches!(apply(&mut catalog, 1, Change::DeleteTopic(topic.into())), Err(Refusal::NotFound(_))));
    }
    assert!(catalog.topic("read").is_some_and(|topic| topic.record.is_none()) && catalog.topic("unread").is_none());
}

/// What a store would tell another server of this diff.
fn stored(diff: Result<Diff, Refusal>) -> StoredChanges {
    let Updates { topics, subscriptions, .. } = updates(diff);
    StoredChanges {
        topics: topics.into_iter().map(|(name, update)| (name, update.entry.record)).collect(),
        subscriptions: subscriptions
            .into_iter()
            .map(|(name, update)| (name.to_string(), Some(update.entry.stored_record())))
            .collect(),
    }
}

/// Takes the steps, and names them.
fn follow(catalog: &mut Catalog, changes: StoredChanges) -> Vec<String> {
    let steps = catalog.steps_to(changes);
    let names = steps.iter().map(|step| format!("{step:?}").split('(').next().unwrap().to_owned()).collect();
    steps.into_iter().for_each(|step| drop(apply(catalog, 99, step).unwrap()));
    names
}

#[test]
fn another_servers_changes_are_followed_and_what_was_made_again_is_deleted_first() {
    let (mut theirs, mut ours) = (Catalog::default(), Catalog::default());
    let made = stored(apply(&mut theirs, 1, set("a", json!({"topics": ["t"]}))));
    assert_eq!(follow(&mut ours, made.clone()), ["FollowTopic", "FollowSubscription"]);
    assert_eq!(follow(&mut ours, made), [""; 0]);

    apply(&mut theirs, 2, Change::DeleteSubscription("a".into())).unwrap();
    let made_again = stored(apply(&mut theirs, 3, set("a", json!({"topics": ["t"]}))));
    assert_eq!(follow(&mut ours, made_again), ["DeleteSubscription", "FollowSubscription"]);
    let emptied = ours.compared_with(Records::default());
    assert_eq!(follow(&mut ours, emptied), ["DeleteSubscription", "DeleteTopic"]);
}

#[test]
fn what_the_file_declares_is_not_followed() {
    let mut ours = Catalog::default();
    apply(&mut ours, 1, Change::Start(on_redis(json!({"a": {"topics": ["t"]}})), Records::default())).unwrap();
    let mut other = Catalog::default();
    apply(&mut other, 1, Change::Start(on_redis(json!({})), Records::default())).unwrap();
    let mut theirs = stored(apply(&mut other, 2, set("a", json!({"topics": ["u"]}))));
    assert!(!ours.lacks_declared(&theirs));
    assert_eq!(follow(&mut ours, theirs.clone()), ["FollowTopic"]);
    theirs.subscriptions.insert("a".into(), None);
    assert!(ours.lacks_declared(&theirs) && ours.steps_to(theirs).is_empty());
}

#[test]
fn a_routed_subscription_is_stored_as_any_other_and_a_reload_touches_it_only_if_it_changes() {
    let (mut catalog, own) =
        (Catalog::default(), json!({"topics": ["t"], "match": {"customer": "7"}, "timeout": "90s"}));
    let made = updates(apply(&mut catalog, 1, set("s", own.clone())));
    let (entry, record) = (&made.subscriptions["s"].entry, &made.subscriptions["s"].unsaved.as_ref().unwrap().record);
    assert!(entry.definition.route().is_some() && entry.stored_record() == *record);
    let stored = serde_json::to_value(record).unwrap();
    assert_eq!((&stored["own"], &stored["settings"]), (&own, &own));
    assert_eq!(entry.definition.whole().resolved.shown["max_attempts"], 6);

    assert!(updates(apply(&mut catalog, 2, Change::Reload(Box::default()))).subscriptions.is_empty());
    let mut config = Box::<forebay_core::settings::Config>::default();
    config.default_subscription.insert("max_backlog".into(), 5.into());
    let bounded = updates(apply(&mut catalog, 3, Change::Reload(config)));
    let update = &bounded.subscriptions["s"];
    assert!(
        update.entry.definition.route().is_none()
            && !update.is_new()
            && update.entry.record.filter_changed_at.is_none()
    );

    let grouped = json!({"topics": ["t"], "match": {"customer": "7"}, "overflow": "drop-oldest", "group": "g"});
    assert!(refusal(apply(&mut catalog, 4, set("other", grouped))).contains("group"));
}

#[test]
fn a_merge_may_remove_a_label_from_a_subscription_that_has_none() {
    let mut catalog = Catalog::default();
    apply(&mut catalog, 1, set("a", json!({"topics": ["t"]}))).unwrap();
    let merge = Keys::Merge(json!({"labels": {"trial": null, "tier": "gold"}}));
    let changed = updates(apply(&mut catalog, 2, Change::SetSubscription("a".into(), merge)));
    assert_eq!(changed.subscriptions["a"].entry.definition.whole().resolved.shown["labels"], json!({"tier": "gold"}));
}
