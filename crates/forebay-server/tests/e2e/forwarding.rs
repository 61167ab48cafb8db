//! Two servers on one Redis, each of which answers for the other's subscriptions.

use crate::harness::*;

const TOKENS: &str = r#"
[tokens.admin]
secret = "admin"
admin = true
"#;

/// Whether this server delivers the subscription itself.
fn owns(server: &Server, name: &str) -> bool {
    let ready = server.get("/readyz").token("admin").ok();
    let details = ready["checks"]["subscriptions"]["details"].as_array().unwrap();
    details.iter().any(|detail| detail["name"] == name && detail["state"] == "active")
}

#[test]
fn either_server_answers_for_a_subscription_until_its_owner_dies() {
    let url = std::env::var("REDIS_URL").expect("REDIS_URL is not set: run the tests under scripts/with-brokers");
    let name = format!("forwarded-{}", uuid::Uuid::new_v4().simple());
    let config = format!(
        "[backends.redis]\nurl = {url:?}\n[defaults.topic]\nbackend = \"redis\"\n{}{TOKENS}",
        subscription(&name, &name, "max_attempts = 1")
    );
    let (mut owner, mut other) = (Server::start(&config), Server::start(&config));
    let path = format!("/v1/subscriptions/{name}");
    let listed = |server: &Server| server.get("/v1/subscriptions").token("admin").ok();
    until("one owner that both know", || {
        let is_active = |server| listed(server)["subscriptions"][0]["state"] == "active";
        owns(&owner, &name) != owns(&other, &name) && is_active(&owner) && is_active(&other)
    });
    if owns(&other, &name) {
        std::mem::swap(&mut owner, &mut other);
    }

    let act = |server: &Server, action: &str| server.post(&format!("{path}/{action}")).token("admin");
    let pulled = std::thread::scope(|scope| {
        let waiting = scope.spawn(|| act(&other, "pull").json(json!({"wait": "1m"})).ok());
        other.post(&format!("/v1/topics/{name}/events")).token("admin").json(json!({"n": 1})).ok();
        waiting.join().unwrap()
    });
    let receipts = receipts(pulled["events"].as_array().unwrap());
    assert_eq!(act(&other, "nack").json(json!({"receipts": receipts})).ok()["accepted"], 1);
    assert_eq!(other.get(&format!("{path}/dead-letters?limit=1")).token("admin").ok()["events"][0]["data"]["n"], 1);
    other.get(&format!("{path}/dead-letters/0-1")).token("admin").refused(404);
    until("the owner's finding", || other.get("/v1/findings").token("admin").send().text().contains("dead-letters"));
    assert!(act(&other, "pull").header("Forebay-Forwarded", "1").refused(503).contains("changing owner"));

    owner.kill();
    assert!(act(&other, "pull").refused(503).contains(&owner.url));
    assert_eq!(listed(&other), json!({"subscriptions": [], "unreachable": [name]}));
    until("the take-over", || owns(&other, &name));
    assert_eq!(other.get(&path).token("admin").ok()["ledger"]["dead"], 1);
}

#[test]
fn requests_are_forwarded_to_the_url_that_the_owner_advertises() {
    let (front, name) = (Target::start(), fresh_name());
    let tables = on_broker(&broker_url("REDIS_URL")) + &subscription(&name, &name, "");
    let owner = Server::start(&format!("[server]\nadvertise = {:?}\n{tables}", front.url.replace("/hook", "")));
    until("it to attach", || owner.status(&name)["state"] == "active");
    let other = Server::start(&tables);
    let path = format!("/v1/subscriptions/{name}/ack");
    until("a forwarded request", || other.post(&path).json(json!({"receipts": []})).send().status == 204);
    assert!(front.pushes().iter().any(|request| request.path == path));
}
