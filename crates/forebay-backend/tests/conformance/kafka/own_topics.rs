//! Forebay's own topics, when someone else has made them or the cluster has rules for them.

use forebay_backend::Error;
use forebay_core::event::NewEvent;
use forebay_core::feed::{Lane, Request, Row};
use forebay_core::ledger::{Disposition, Tally};

use super::damage::damage;
use super::native::Native;
use crate::rig::{KAFKA, Rig, append, topic_spec, until, variable};

const SHARED: [&str; 2] = ["forebay.state", "forebay.owners"];

/// For a rig that is alone.
async fn delete_shared_topics(rig: &Rig) {
    let native = Native::new(rig);
    for topic in native.topics().into_iter().filter(|topic| SHARED.contains(&topic.as_str())) {
        native.delete(&topic).await;
    }
}

fn dead_letter_name(rig: &Rig) -> String {
    let prefix = format!("forebay.dead.{}.", rig.subscription("a"));
    Native::new(rig).topics().into_iter().find(|name| name.starts_with(&prefix)).unwrap()
}

fn dead_letter_topic(rig: &Rig) -> Native {
    Native::new(rig).on(&dead_letter_name(rig))
}

/// The limits on new topics, until it is dropped.
struct Rules;

impl Rules {
    fn set(rules: &str) -> Self {
        std::fs::write(variable("KAFKA_TOPIC_RULES"), rules).unwrap();
        Self
    }
}

impl Drop for Rules {
    fn drop(&mut self) {
        std::fs::write(variable("KAFKA_TOPIC_RULES"), "").unwrap();
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn topics_that_were_made_by_hand_are_a_hazard_until_they_are_safe() {
    let rig = Rig::alone(&KAFKA).await;
    delete_shared_topics(&rig).await;
    let [state, owners] = SHARED.map(|topic| Native::new(&rig).on(topic));
    state.create(16, &[("cleanup.policy", "compact,delete")]).await;
    owners.create(1, &[]).await;
    let (_topic, mut reader, _) = rig.filled(1).await;
    let hazard = rig.backend.hazard().unwrap();
    assert!(hazard.why.contains("forebay.state has cleanup.policy = compact,delete"), "{hazard:?}");
    let fix = "cleanup.policy=compact,message.timestamp.type=LogAppendTime,min.compaction.lag.ms=60000";
    assert!(hazard.fix.contains(&format!("{fix} on the topic forebay.owners")), "{hazard:?}");
    assert!(reader.extent.borrow().inexact);

    let held = reader.take(1).await;
    reader.change([held[0].dead_letter(1, "500")]).await;
    state.configure(&[("cleanup.policy", "compact")]).await;
    owners.configure(&fix.split(',').map(|pair| pair.split_once('=').unwrap()).collect::<Vec<_>>()).await;
    let letters = dead_letter_topic(&rig);
    letters.configure(&[("retention.ms", "60000")]).await;
    let hazard = until("only the dead letters to be unsafe", async || {
        rig.backend.hazard().filter(|hazard| SHARED.iter().all(|topic| !hazard.why.contains(topic)))
    })
    .await;
    assert!(hazard.fix.starts_with("Set retention.ms=-1 on the topic forebay.dead."), "{hazard:?}");
    until("it to be exact", async || (!reader.extent.borrow().inexact).then_some(())).await;
    delete_shared_topics(&rig).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn topics_are_made_with_the_nearest_settings_that_a_policy_allows() {
    let rig = Rig::alone(&KAFKA).await;
    delete_shared_topics(&rig).await;
    // The first is Confluent Cloud's. The last names no setting.
    let _rules = Rules::set(
        "segment.bytes 52428800 1073741824 Config property 'segment.bytes' is outside its limits.\n\
         max.message.bytes 0 2097164 Config property 'max.message.bytes' exceeded its limit.\n\
         retention.ms -1 1e10 Ask the platform team about retention.ms.\n\
         min.cleanable.dirty.ratio 0.5 0.5 No.\n",
    );
    let (_topic, mut reader, _) = rig.filled(1).await;
    let held = reader.take(1).await;
    reader.change([held[0].dead_letter(1, "500")]).await;
    assert_eq!(reader.letters().await.len(), 1);
    for topic in SHARED {
        assert_eq!(Native::new(&rig).on(topic).setting("segment.bytes").await, "52428800");
    }
    for topic in [Native::new(&rig), dead_letter_topic(&rig)] {
        assert_eq!(topic.setting("max.message.bytes").await, "2097152");
    }
    assert_eq!(rig.backend.hazard(), None);

    let spec = topic_spec(&["retention"], |it| it.retention = Some(std::time::Duration::from_secs(1 << 30)));
    let refusal = rig.backend.open_topic(&rig.subscription("long"), spec).await.err();
    assert!(matches!(&refusal, Some(Error::Invalid(why)) if why.contains("Ask the platform team")), "{refusal:?}");
    delete_shared_topics(&rig).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_letter_that_is_too_large_for_its_topic_stays_unfinished_while_the_rest_is_settled() {
    let rig = Rig::new(&KAFKA).await;
    let (topic, mut reader, _) = rig.filled(3).await;
    append(&topic, [NewEvent::new(format!("3{}", " ".repeat(2_000_000)))]).await;
    let held = reader.take(4).await;
    reader.change([held[0].dead_letter(1, "500")]).await;
    dead_letter_topic(&rig).configure(&[("max.message.bytes", "1000000"), ("retention.ms", "-1")]).await;

    let changes =
        vec![held[3].dead_letter(1, "500"), held[1].finish(Disposition::Acked), held[2].dead_letter(1, "500")];
    let spent_rows = [3, 2].map(|index| Row { lane: Lane::SPENT, ..held[index].row.clone() }).into();
    let response = reader.exchange(Request { changes, spent_rows, ..Request::default() }).await.unwrap();
    let refused = response.refused_letters.unwrap();
    assert!(refused.reason.contains("too large") && refused.rows.len() == 1, "{refused:?}");
    assert_eq!((response.status.tally.acked, reader.letters().await.len()), (1, 2));
    drop(reader);
    let mut reader = rig.reader(&topic, "a").await;
    reader.expect([3]).await;
    assert_eq!(reader.status.tally, Tally { acked: 1, dead: 2, ..Tally::default() });
}

#[tokio::test(flavor = "multi_thread")]
async fn damage_in_a_dead_letter_topic_is_a_hazard_and_hides_no_other_letter() {
    let rig = Rig::new(&KAFKA).await;
    let (_topic, mut reader, _) = rig.filled(3).await;
    for held in reader.take(3).await {
        reader.change([held.dead_letter(1, "500")]).await;
    }
    let name = dead_letter_name(&rig);
    damage(&name, 0, 1, |size| size - 2);
    assert_eq!(reader.page(None, 10).await.0, [0, 2]);
    assert!(rig.backend.hazard().unwrap().why.contains(&format!("{name} is damaged")));
}
