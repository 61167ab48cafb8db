//! Publishing, reading a topic, and the refusal of wrong requests.

use std::collections::BTreeSet;

use crate::harness::*;

const EVENTS: &str = "/v1/topics/t/events";
const BATCH: &str = "/v1/topics/t/batch";

fn with_subscription(config: &str) -> Server {
    Server::start(&format!("{config}\n{}", subscription("s", "t", "order_by = \"none\"")))
}

#[test]
fn headers_become_the_events_fields() {
    let server = with_subscription("");
    let request = server.post(EVENTS).body("hello").header("Content-Type", "text/x-greeting");
    let request =
        request.header("Forebay-Key", "Zoë 100%").header("Forebay-Attr-Region", "Île").header("X-Other", "no");
    let request = request.header("ce-type", "hi").header("traceparent", "00-ab-cd-01");
    let reply = request.header("tracestate", "a=1").header("tracestate", "b=2").send();
    assert_eq!(reply.status, 201);
    let event = server.take("s", 1).remove(0);
    let attributes = json!({"region": "Île", "ce-type": "hi", "traceparent": "00-ab-cd-01", "tracestate": "a=1,b=2"});
    let expected = json!({
        "id": reply.json()["id"], "topic": "t", "key": "Zoë 100%", "content_type": "text/x-greeting", "text": "hello",
        "attributes": attributes, "attempt": 1,
        "partition": event["partition"], "receipt": event["receipt"], "published_at": event["published_at"],
    });
    assert_eq!(event, expected);
    assert!(event["published_at"].as_str().unwrap().parse::<forebay::Timestamp>().is_ok());
}

#[test]
fn json_is_never_reserialised_on_its_way_in_or_out() {
    let server = with_subscription("");
    let odd = r#"{"b": 1.0,  "a":12345678901234567890123, "a":"\u00e9"}"#;
    server.post(EVENTS).body(format!("{odd}\n")).ok();
    server.post(BATCH).body(format!("\u{feff}{{\"events\": [{{\"data\": {odd} }}]}}\r\n")).ok();
    let page = server.get(EVENTS).send().text();
    assert!(page.contains(&format!("\"data\":{odd}\n}}")) && page.contains(&format!("\"data\":{odd}}}")), "{page}");
}

#[test]
fn a_batchs_body_field_implies_its_content_type() {
    let server = with_subscription("");
    let events = [
        json!({"data": null}),
        json!({"text": "é"}),
        json!({"base64": "/wA="}),
        json!({"text": "<a/>", "content_type": "text/xml", "attributes": {"Colour": "red"}}),
    ];
    let ids = server.publish_batch("t", events.clone());
    let types = ["application/json", "text/plain; charset=utf-8", "application/octet-stream", "text/xml"];
    let pulled = server.take("s", 4);
    for (index, field) in ["data", "text", "base64", "text"].into_iter().enumerate() {
        let event = pulled.iter().find(|event| event["id"] == ids[index]).unwrap();
        assert_eq!((event.get(field), &event["content_type"]), (events[index].get(field), &json!(types[index])));
    }
    let last = server.get(&format!("{EVENTS}/{}?encoding=base64", ids[3])).ok();
    assert_eq!((&last["base64"], &last["attributes"]), (&json!("PGEvPg=="), &json!({"colour": "red"})));
}

#[test]
fn an_idempotency_key_is_remembered_across_a_crash() {
    let mut server = with_subscription("");
    let first = server.post(EVENTS).header("Idempotency-Key", "once").ok()["id"].clone();
    server.crash_and_restart();
    let again = server.post(EVENTS).header("Idempotency-Key", "once").send();
    assert_eq!((again.status, &again.json()["id"]), (200, &first));
    let ids = server.publish_batch("t", ["once", "new", "new"].map(|key| json!({"data": 1, "idempotency_key": key})));
    assert!(ids[0] == first && ids[1] == ids[2] && ids[0] != ids[1], "{ids:?}");
    server.settles("s", &[("received", 2)]);
}

#[test]
fn an_idempotency_key_is_forgotten_after_the_window() {
    let server = with_subscription("[topics.t]\ndedup_window = \"300ms\"");
    let publish = || server.post(EVENTS).header("Idempotency-Key", "k").send().status;
    assert_eq!(publish(), 201);
    until("the key to be forgotten", || publish() == 201);
}

#[test]
fn a_delayed_event_waits_through_a_restart_and_cannot_outlast_retention() {
    let mut server = with_subscription("[topics.t]\nretention = \"2h\"");
    server.post(EVENTS).header("Forebay-Delay", "1h").body("later").ok();
    let began = std::time::Instant::now();
    server.publish_batch("t", [json!({"text": "soon", "delay": "1s"})]);
    assert!(server.post(EVENTS).header("Forebay-Delay", "3h").refused(422).contains("retention"));
    server.restart();
    assert_eq!(server.take("s", 1)[0]["text"], "soon");
    assert!(began.elapsed().as_millis() >= 1000);
    server.settles("s", &[("received", 2), ("delayed", 1), ("pending", 1)]);
}

#[test]
fn an_event_that_fails_the_schema_is_refused_with_its_path() {
    let server = with_subscription("");
    let schema = json!({"type": "object", "properties": {"total": {"type": "number"}}});
    server.put("/v1/topics/t").json(json!({"schema": schema})).ok();
    assert!(server.post(EVENTS).json(json!({"total": "x"})).refused(422).contains("total"));
    server.post(EVENTS).body("not JSON").refused(422);
    server.post(BATCH).json(json!({"events": [{"data": {"total": 1}}, {"data": {"total": []}}]})).refused(422);
    server.publish("t", json!({"total": 1}));
    server.settles("s", &[("received", 1)]);
}

#[test]
fn a_key_keeps_to_one_partition_and_keyless_events_spread() {
    let server = with_subscription("[topics.t]\npartitions = 4");
    server.publish_numbers("t", 0..20, 1);
    server.publish_numbers("t", 20..60, 0);
    let events = server.drain("s");
    let partitions = |keyed: bool| -> BTreeSet<_> {
        events
            .iter()
            .filter(|event| event["key"].is_string() == keyed)
            .map(|event| event["partition"].as_u64())
            .collect()
    };
    assert_eq!((partitions(true).len(), partitions(false).len()), (1, 4));
}

#[test]
fn a_topic_is_paged_without_consuming_it() {
    let server = with_subscription("");
    let ids = server.publish_numbers("t", 0..7, 0);
    let page = |query: &str| {
        let page = server.get(&format!("{EVENTS}?{query}")).ok();
        (numbers(page["events"].as_array().unwrap()), page["next"].as_str().map(str::to_owned))
    };
    let (first, next) = page("limit=4");
    assert_eq!(first, [0, 1, 2, 3]);
    let (rest, next) = page(&format!("limit=4&after={}", next.unwrap()));
    assert_eq!(rest, [4, 5, 6]);
    assert_eq!(page(&format!("after={}", next.unwrap())), (vec![], None));
    assert_eq!(page(&format!("after={}", ids[4])).0, [5, 6]);
    assert_eq!(page("last=true&limit=2").0, [5, 6]);
    server.settles("s", &[("lag", 7)]);
}

#[test]
fn a_trace_says_where_the_event_stands_with_each_subscription() {
    let config = ["acked", "dead", "lag", "pending"].map(|name| subscription(name, "t", "max_attempts = 1")).concat();
    let server = Server::start(&(config + &subscription("filtered", "t", "filter = \"false\"")));
    let id = server.publish("t", json!({"n": 1}));
    server.drain("acked");
    server.nack("dead", &server.take("dead", 1), "no such account");
    server.take("pending", 1);
    server.settles("filtered", &[("filtered", 1)]);
    let trace = server.get(&format!("{EVENTS}/{id}")).ok();
    assert_eq!(trace["data"], json!({"n": 1}));
    let subscriptions = trace["subscriptions"].as_array().unwrap();
    assert!(subscriptions.len() == 5 && subscriptions.iter().all(|one| one["name"] == one["state"]), "{trace}");
    let dead = subscriptions.iter().find(|one| one["name"] == "dead").unwrap();
    assert_eq!((&dead["attempts"], &dead["error"]), (&json!(1), &json!("no such account")));
    server.get(&format!("{EVENTS}/nothing")).refused(404);
}

#[test]
fn input_past_a_limit_is_refused_whole_and_input_at_it_is_taken() {
    let server = with_subscription("[server]\nmax_event_size = \"1KiB\"");
    let batch = |last: Value| server.post(BATCH).json(json!({"events": [{"data": 1}, last]}));
    let attributes = |count| Value::from_iter((0..count).map(|index| (format!("a{index}"), "v")));
    assert!(server.post(EVENTS).body([0; 1025]).refused(413).contains("max_event_size"));
    server.post(EVENTS).header("Forebay-Key", "k".repeat(1025)).refused(413);
    server.post(EVENTS).header("Forebay-Attr-A", "v".repeat(17_000)).refused(413);
    batch(json!({"text": "x".repeat(1025)})).refused(413);
    batch(json!({"data": 1, "key": "k".repeat(1025)})).refused(413);
    batch(json!({"data": 1, "attributes": attributes(65)})).refused(413);
    server.post(BATCH).json(json!({"events": vec![json!({"data": 1}); 10_001]})).refused(413);
    server.post(&format!("/v1/topics/{}/events", "n".repeat(201))).refused(400);

    server.post(EVENTS).body([0; 1024]).header("Forebay-Key", "k".repeat(1024)).ok();
    batch(json!({"data": 1, "attributes": attributes(64)})).ok();
    server.publish_batch("t", vec![json!({"data": 1}); 10_000]);
    server.publish(&"n".repeat(200), json!(1));
    server.settles("s", &[("received", 10_003)]);
}

#[test]
fn a_wrong_request_gets_a_problem_that_names_the_cause() {
    let server = with_subscription("");
    let batch = |events: &str| server.post(BATCH).body(format!("{{\"events\": [{{\"data\": 1}}, {events}]}}"));
    let pull = |body: &str| server.post("/v1/subscriptions/s/pull").body(body);
    let deep = "[".repeat(100_000) + &"]".repeat(100_000);
    let cases = [
        (server.post(EVENTS).header("Forebay-Delay", "soon"), 400, "forebay-delay"),
        (server.post(EVENTS).header("Forebay-Dealy", "1s"), 400, "did you mean forebay-delay"),
        (server.post(EVENTS).header("Forebay-Key", b"\xff"), 400, "UTF-8"),
        (server.post(EVENTS).header("Forebay-Key", "a").header("Forebay-Key", "b"), 400, "twice"),
        (server.post(EVENTS).header("Idempotency-Key", ""), 400, "idempotency"),
        (server.post(EVENTS).header("Content-Encoding", "gzip"), 415, "Content-Encoding"),
        (server.post("/v1/topics/a%20b/events"), 400, "not a valid name"),
        (server.post("/v1/topics/%ff/events"), 400, "UTF-8"),
        (server.post(BATCH), 400, "events"),
        (server.post(BATCH).body("{\"events\": ["), 400, "not valid JSON"),
        (batch("{}"), 400, "events[1]: give the body"),
        (batch("[1]"), 400, "events[1]"),
        (batch(r#"{"data": 1, "text": ""}"#), 400, "exactly one"),
        (batch(r#"{"base64": "!"}"#), 400, "events[1]: base64"),
        (batch(r#"{"data": 1, "kye": "k"}"#), 400, "did you mean `key`"),
        (batch(r#"{"data": 1, "delay": 5}"#), 400, "events[1].delay"),
        (batch(r#"{"data": 1, "attributes": {"a": 1}}"#), 400, "events[1]: attributes"),
        (batch(&format!("{{\"data\": {deep}}}")), 400, "nested"),
        (server.put("/v1/topics/u").body(format!("{{\"schema\": {deep}}}")), 400, "recursion limit"),
        (pull(r#"{"max": 0}"#), 400, "max must be"),
        (pull(r#"{"wait": "1h"}"#), 400, "wait may be"),
        (pull(r#"{"lease": "0s"}"#), 400, "lease"),
        (pull(r#"{"encoding": "hex"}"#), 400, "base64"),
        (server.post("/v1/subscriptions/z/pull"), 404, "z"),
        (server.post("/v1/subscriptions/s/seek").body(r#"{"to": "yesterday"}"#), 400, "RFC 3339"),
        (server.get("/v1/topics/t/events?limit=x"), 400, "limit"),
        (server.get("/v1/topics/t/events?limt=1"), 400, "did you mean `limit`"),
        (server.delete("/v1/subscriptions/s/dead-letters?id=1"), 400, "query string"),
        (server.post("/v1/topics/%ff/events"), 400, "not UTF-8"),
        (server.post("/v1/topics/t/event"), 404, "did you mean /v1/topics/t/events"),
        (server.get("/v1/subscriptions/s/pull"), 405, "GET"),
    ];
    for (request, status, cause) in cases {
        let detail = request.refused(status);
        assert!(detail.contains(cause), "{detail:?} does not say {cause:?}");
    }
    assert_eq!(server.get("/v1/subscriptions/s/pull").send().header("allow"), "POST");
    assert_eq!(server.post("/livez").send().header("allow"), "GET,HEAD");
    let head = server.request("HEAD", "/v1/subscriptions/%73").send();
    assert_eq!((head.header("content-type"), &*head.text()), ("application/json", ""));
    assert_eq!(server.status("s")["ledger"]["received"], 0);
}
