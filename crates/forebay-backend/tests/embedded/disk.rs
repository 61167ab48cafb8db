//! A disk that really fills: a small tmpfs. Each test runs itself again in a mount namespace of its own, which takes
//! util-linux's `unshare` and a kernel that allows user namespaces.

#![cfg(target_os = "linux")]

use std::path::PathBuf;
use std::process::Command;

use forebay_backend::{Backend, Error};

use crate::rig::*;

const MOUNT: &str = "FOREBAY_TEST_SMALL_DISK";

/// The small disk, in the inner run. The outer run returns `None` once the inner one has passed.
fn small_disk(test: &str) -> Option<PathBuf> {
    if let Some(path) = std::env::var_os(MOUNT) {
        return Some(path.into());
    }
    let directory = tempfile::tempdir().unwrap();
    let script = format!("mount -t tmpfs -o size=24m tmpfs \"${MOUNT}\" && exec \"$0\" --exact disk::{test}");
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", &script]).arg(std::env::current_exe().unwrap());
    let output = command.env(MOUNT, directory.path()).output().unwrap();
    let report = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
    None
}

#[tokio::test]
async fn a_backlog_that_fills_the_disk_is_delivered_and_then_publishing_recovers() {
    let Some(disk) = small_disk("a_backlog_that_fills_the_disk_is_delivered_and_then_publishing_recovers") else {
        return;
    };
    let (store, topic) = open(&disk, |topic| topic.max_events = Some(1)).await;
    let mut attached = attach(&topic, "a").await;
    let mut accepted = 0;
    while accepted < 10_000 {
        match topic.append(events(10, 10_000)).await {
            Ok(_) => accepted += 10,
            Err(Error::Full(_)) => break,
            Err(other) => panic!("{other}"),
        }
    }
    assert!((1200..2500).contains(&accepted) && store.disk().unwrap().full, "{accepted}");
    for _ in 0..accepted / 5 {
        assert_eq!(consume(&mut attached, 5).await, 5);
    }
    until("room", || !store.disk().unwrap().full).await;
    publish(&topic, 10, 10_000).await;
    assert_eq!((topic.state().published, store.problem()), (accepted + 10, None));
}

#[tokio::test]
async fn delivery_and_a_restart_go_on_when_someone_else_fills_the_disk() {
    let Some(disk) = small_disk("delivery_and_a_restart_go_on_when_someone_else_fills_the_disk") else { return };
    let (store, topic) = open(&disk.join("data"), |_| {}).await;
    let mut attached = attach(&topic, "a").await;
    publish(&topic, 1000, 500).await;
    std::fs::write(disk.join("theirs"), vec![1; 25 << 20]).unwrap_err();
    for _ in 0..900 {
        assert_eq!(consume(&mut attached, 1).await, 1);
    }
    assert!(matches!(topic.append(events(1, 1)).await, Err(Error::Full(_))));
    store.close().await;

    let (store, topic) = open(&disk.join("data"), |_| {}).await;
    assert_eq!(consume(&mut attach(&topic, "a").await, 1000).await, 100);
    std::fs::remove_file(disk.join("theirs")).unwrap();
    until("room", || !store.disk().unwrap().full).await;
    publish(&topic, 1, 1).await;
    assert_eq!((topic.state().published, store.problem()), (1001, None));
}

#[tokio::test]
async fn a_store_starts_on_a_disk_that_filled_while_it_was_stopped() {
    let Some(disk) = small_disk("a_store_starts_on_a_disk_that_filled_while_it_was_stopped") else { return };
    let (store, topic) = open(&disk.join("data"), |_| {}).await;
    publish(&topic, 10, 500).await;
    store.close().await;
    std::fs::write(disk.join("theirs"), vec![1; 25 << 20]).unwrap_err();
    let (store, topic) = open(&disk.join("data"), |_| {}).await;
    assert_eq!(consume(&mut attach(&topic, "a").await, 99).await, 10);
    assert!(store.disk().unwrap().full);
}
