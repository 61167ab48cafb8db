//! `forebay demo`.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use rustix::process::{Pid, kill_process};

use crate::harness::*;

struct Demo(Child);

impl Drop for Demo {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

#[test]
fn the_demo_shows_trouble_takes_its_own_fix_and_leaves_nothing_behind() {
    let folder = tempfile::tempdir().unwrap();
    let mut command = forebay(folder.path());
    command.args(["demo", "--listen", "127.0.0.1:0"]).env("TMPDIR", folder.path());
    let mut demo = Demo(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    let mut lines = BufReader::new(demo.0.stdout.take().unwrap()).lines();
    let url = lines.find_map(|line| Some(line.unwrap().split_once("FOREBAY_URL=")?.1.to_owned())).unwrap();
    let cli = |args: &[&str]| run(forebay(folder.path()).args(args).env("FOREBAY_URL", &url), b"");

    until("billing's dead letter", || cli(&["dlq", "list", "billing"]).ok().contains("amount is not a number"));
    let status = |name| cli(&["subscriptions", "status", name, "--json"]).json();
    until("analytics to fall behind", || status("analytics")["seconds_until_loss"].is_number());
    assert!(status("search")["ledger"]["acked"].as_u64() > Some(0));
    cli(&["subscriptions", "set", "analytics", "concurrency=6"]).ok();
    assert_eq!(status("analytics")["concurrency"], 6);

    kill_process(Pid::from_child(&demo.0), Signal::INT).unwrap();
    assert_eq!(until_some("the demo to stop", || demo.0.try_wait().unwrap()).code(), Some(0));
    assert_eq!(std::fs::read_dir(folder.path()).unwrap().count(), 0);
}
