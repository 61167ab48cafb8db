//! Leases by the thousand, and telling that nothing has changed.

use std::sync::Arc;

use forebay_backend::postgres::Postgres;
use forebay_backend::{Backend, Claim, Lease};
use forebay_core::ownership::Unchanged;
use futures_util::future::join_all;

use super::setup::{FIRST, SECOND, Schema};
use crate::rig::{own, until};

/// Those that it was given.
async fn claim_all(backend: &Postgres, names: &[String], me: &str) -> Vec<Arc<dyn Lease>> {
    let claims = join_all(names.iter().map(|name| backend.coordinator().unwrap().claim(name, me))).await;
    claims
        .into_iter()
        .filter_map(|claim| if let Claim::Owned(lease) = claim.unwrap() { Some(lease) } else { None })
        .collect()
}

#[tokio::test]
async fn thousands_are_claimed_and_released_in_few_statements_and_each_has_one_owner() {
    let schema = Schema::new().await;
    let (one, other) = (schema.backend(), schema.backend());
    one.check().await.unwrap();
    let names = Vec::from_iter((0..3000).chain([7]).map(|index| format!("s{index}")));
    let reversed = Vec::from_iter(names.iter().rev().cloned());
    let (first, second) = tokio::join!(claim_all(&one, &names, FIRST), claim_all(&other, &reversed, SECOND));
    let statements = async || schema.sql.value::<i64>("SELECT count(DISTINCT xmin::text) FROM leases").await;
    assert_eq!(first.len() + second.len(), 3000);
    assert!(statements().await <= 20, "{}", statements().await);

    let last_epoch = first.iter().chain(&second).map(|lease| lease.epoch()).max().unwrap();
    join_all(first.iter().chain(&second).map(|lease| lease.release())).await;
    assert_eq!(schema.sql.value::<i64>("SELECT count(holder) FROM leases").await, 0);
    assert!(statements().await <= 20, "{}", statements().await);
    let heir = schema.backend();
    let again = claim_all(&heir, &names, SECOND).await;
    assert!(again.len() == 3000 && again.iter().all(|lease| lease.is_valid() && lease.epoch() > last_epoch));

    heir.close().await;
    assert_eq!(claim_all(&schema.backend(), &names, FIRST).await.len(), 3000);
}

#[tokio::test]
async fn a_server_learns_of_each_change_of_peers_and_leases_and_otherwise_that_there_is_none() {
    let schema = Schema::new().await;
    let (one, other) = (schema.backend(), schema.backend());
    let (ours, theirs) = (one.coordinator().unwrap(), other.coordinator().unwrap());
    let becomes = async |peers, leases| {
        let wanted = Unchanged { peers, leases };
        until(&format!("{wanted:?}"), async || (ours.unchanged(FIRST).await.unwrap() == wanted).then_some(())).await
    };
    let leases = [own(&other, "a", SECOND).await, own(&other, "b", SECOND).await, own(&one, "c", FIRST).await];
    ours.announce(FIRST, &["c".into()]).await.unwrap();
    becomes(true, true).await;

    for list in [vec!["a".into()], vec!["b".into()]] {
        theirs.announce(SECOND, &list).await.unwrap();
        becomes(false, true).await;
        ours.announce(FIRST, &["c".into()]).await.unwrap();
        becomes(true, true).await;
    }
    leases[0].release().await;
    becomes(true, false).await;
    becomes(true, true).await;
    other.close().await;
    becomes(true, false).await;
    schema.sql.run("UPDATE servers SET seen_at = 0").await;
    becomes(false, true).await;
    assert_eq!(schema.sql.value::<String>("SELECT url FROM servers WHERE seen_at > 0").await, FIRST);
    schema.sql.run("UPDATE holders SET renewed_at = 0").await;
    becomes(false, false).await;
    assert!(!leases[2].is_valid());
}
