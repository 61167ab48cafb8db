//! Subscribers.

use std::sync::mpsc;
use std::time::Duration;

use parking_lot::Mutex;

use super::{BINARY, Bunny, Store, queue};
use crate::harness::{Push, Response, Signal, Target, Value, json, until};

/// A publisher and a subscriber of a new queue.
fn subscribed(store: Store, target: &Target, mut subscriber: Value) -> (Bunny, String) {
    let queue = queue();
    (subscriber["queueName"], subscriber["target"]) = (json!(queue), json!(target.url));
    (Bunny::start(store, json!({"publishers": [{"queueName": queue}], "subscribers": [subscriber]})), queue)
}

fn failing(status: u16) -> Target {
    let target = Target::start();
    target.respond(move |_| status);
    target
}

fn gap(earlier: &Push, later: &Push) -> Duration {
    later.began - earlier.ended.unwrap().0
}

pub fn a_push_has_bunnys_headers_and_leaves_out_absent_ones(store: Store) {
    let target = Target::start();
    target.respond(|push| if push.attempt() == 1 { 404 } else { 200 });
    let (bunny, queue) = subscribed(store, &target, json!({"retryDelay": 1}));
    let id = bunny.publishing(&queue, b"\0\xff").header("x-bunny-appid", "till").ok()["messageId"].clone();
    for (push, redelivered) in target.receives(2).iter().zip(["false", "true"]) {
        let names = ["content-type", "x-bunny-messageid", "x-bunny-appid", "x-bunny-from-queue", "x-bunny-redelivered"];
        assert_eq!(names.map(|name| push.header(name)), [BINARY, id.as_str().unwrap(), "till", &queue, redelivered]);
        assert_eq!((&push.body[..], push.header("x-bunny-message-count")), (&b"\0\xff"[..], "-1"));
        assert!(!push.headers.contains_key("x-bunny-correlationid"));
    }
    bunny.server.settles(&queue, &[("acked", 1)]);
}

pub fn a_redirect_fails_and_the_last_failure_moves_the_message_to_a_new_queue(store: Store) {
    let (target, queue, dead) = (Target::start(), queue(), queue());
    target.respond(|_| Response(307, vec![("location", "/elsewhere".into())]));
    let subscriber = json!({
        "queueName": queue, "target": target.url, "retries": 2, "retryDelay": 100,
        "deadLetterPolicy": "dlq", "deadLetterQueueName": dead,
    });
    let mut file = json!({"publishers": [{"queueName": queue}], "subscribers": [subscriber]});
    let mut bunny = Bunny::start(store, file.clone());
    let sent = bunny.publishing(&queue, "x").header("x-bunny-correlationid", "c-1").ok();
    bunny.server.settles(&queue, &[("discarded", 1), ("pending", 0)]);
    let [first, second, third] = &target.pushes()[..] else { panic!("{:?}", target.pushes()) };
    assert!(gap(first, second) >= Duration::from_millis(99) && gap(second, third) >= Duration::from_millis(199));
    assert_eq!(third.path, "/hook");

    bunny.server.stop();
    file["consumers"] = json!([{"queueName": dead}]);
    bunny.server.write("config.yml", file.to_string());
    bunny.launch();
    let letter = bunny.next(&dead);
    assert_eq!((letter.text().as_str(), letter.header("x-bunny-correlationid")), ("x", "c-1"));
    assert_eq!(letter.header("x-bunny-messageid"), sent["messageId"]);
}

pub fn attempts_outlive_a_restart(store: Store) {
    let target = failing(503);
    let subscriber = json!({"retries": 1, "retryDelay": 3000, "deadLetterPolicy": "discard"});
    let (mut bunny, queue) = subscribed(store, &target, subscriber);
    bunny.publish(&queue, "x");
    target.receives(1);
    bunny.server.stop();
    bunny.launch();
    bunny.server.settles(&queue, &[("discarded", 1)]);
    let pushes = target.pushes();
    assert_eq!(pushes.iter().map(Push::attempt).collect::<Vec<_>>(), [1, 2]);
    assert!(gap(&pushes[0], &pushes[1]) >= Duration::from_millis(2990));
}

pub fn requeue_pauses_between_cycles(store: Store) {
    let target = failing(500);
    let (bunny, queue) = subscribed(store, &target, json!({"retries": 0, "retryDelay": 0}));
    bunny.publish(&queue, "x");
    let pushes = target.receives(2);
    assert!(gap(&pushes[0], &pushes[1]) >= Duration::from_millis(900));
    target.respond(|_| 204);
    bunny.server.settles(&queue, &[("acked", 1)]);
}

pub fn a_stop_waits_for_a_retry_in_flight_and_refuses_new_requests(store: Store) {
    let (target, (finish, finishing)) = (Target::start(), mpsc::channel::<()>());
    let finishing = Mutex::new(finishing);
    target.respond(move |push| if push.attempt() == 1 { 500 } else { finishing.lock().recv().map_or(500, |()| 204) });
    let (mut bunny, queue) = subscribed(store, &target, json!({"retryDelay": 1, "timeout": 0}));
    bunny.publish(&queue, "x");
    target.receives(2);
    bunny.server.signal(Signal::TERM);
    until("the port to refuse", || bunny.request("GET", "/").send().status == 503);
    let refusal = bunny.publishing(&queue, "y").send();
    assert_eq!(refusal.text(), r#"{"statusCode":503,"error":"Service Unavailable","message":"Service Unavailable"}"#);
    assert_eq!((refusal.header("connection"), refusal.header("content-type")), ("close", "application/json"));
    finish.send(()).unwrap();
    assert_eq!(bunny.server.wait(), 0);

    bunny.launch();
    bunny.server.settles(&queue, &[("acked", 1), ("lag", 0), ("pending", 0)]);
    assert_eq!(target.pushes().len(), 2);
}

pub fn messages_that_wait_long_for_a_retry_hold_no_slot(store: Store) {
    let target = Target::start();
    target.respond(|push| if push.body == "bad" { 500 } else { 204 });
    let (bunny, queue) = subscribed(store, &target, json!({"prefetch": 2, "retryDelay": 1e300, "timeout": 0}));
    (0..40).for_each(|n| drop(bunny.publish(&queue, if n < 30 { "bad" } else { "good" })));
    bunny.server.settles(&queue, &[("acked", 10), ("pending", 30)]);
    assert_eq!((target.pushes().len(), target.most_at_once() <= 2), (40, true));
}

pub fn a_prefetch_of_one_keeps_order_through_retries(store: Store) {
    let target = Target::start();
    target.respond(|push| if push.n() % 3 == 0 && push.attempt() == 1 { 500 } else { 204 });
    let (bunny, queue) = subscribed(store, &target, json!({"prefetch": 1, "retryDelay": 50, "timeout": 0}));
    (0..12).for_each(|n| drop(bunny.publish(&queue, json!({"n": n}).to_string())));
    bunny.server.settles(&queue, &[("acked", 12)]);
    assert!(target.pushes().iter().map(Push::n).is_sorted());
}

pub fn subscribers_and_consumers_of_one_queue_compete(store: Store) {
    let (queue, targets) = (queue(), [Target::start(), Target::start()]);
    let gates = targets.each_ref().map(|target| {
        let (open, opening) = mpsc::channel::<()>();
        let opening = Mutex::new(opening);
        target.respond(move |_| opening.lock().recv().map_or(204, |()| 500));
        open
    });
    let subscriber =
        |index: usize| json!({"queueName": queue, "target": targets[index].url, "prefetch": index + 1, "timeout": 0});
    let route = json!([{"queueName": queue}]);
    let file = json!({"publishers": route, "consumers": route, "subscribers": [subscriber(0), subscriber(1)]});
    let bunny = Bunny::start(store, file);
    (0..4).for_each(|n| drop(bunny.publish(&queue, json!({"n": n}).to_string())));
    let held = [targets[0].receives(1), targets[1].receives(2)].concat();
    let mut numbers: Vec<u64> = held.iter().map(Push::n).collect();
    numbers.push(bunny.next(&queue).json()["n"].as_u64().unwrap());
    numbers.sort();
    assert_eq!(numbers, [0, 1, 2, 3]);
    drop(gates);
    bunny.server.settles(&queue, &[("acked", 4)]);
    assert_eq!(targets.map(|target| target.pushes().len()), [1, 2]);
}

pub fn every_attempt_is_measured_and_no_password_is_shown(store: Store) {
    let (slow, down, queues) = (Target::start(), Target::down(), [queue(), queue()]);
    slow.respond(|_| {
        std::thread::sleep(Duration::from_secs(5));
        204
    });
    let subscriber = |queue, target, timeout| {
        json!({
            "queueName": queue, "target": target, "timeout": timeout,
            "retries": 1, "retryDelay": 1, "deadLetterPolicy": "discard",
        })
    };
    let with_password = slow.url.replace("//", "//me:hunter2@");
    let subscribers = [subscriber(&queues[0], &with_password, 500), subscriber(&queues[1], &down.url, 0)];
    let publishers = queues.each_ref().map(|queue| json!({"queueName": queue}));
    let bunny = Bunny::start(store, json!({"publishers": publishers, "subscribers": subscribers}));
    let shown = [with_password.replace("hunter2", "***"), down.url.clone()];
    for ((queue, target), status) in queues.iter().zip(shown).zip(["timeout", "error"]) {
        bunny.publish(queue, "x");
        let labels = format!(r#"queue="{queue}",target="{target}""#);
        bunny.measures(&format!(r#"subscriber_latency_count{{{labels},status="{status}"}} 2"#));
        bunny.measures(&format!("subscriber_failed_messages{{{labels}}} 1"));
        bunny.measures(&format!("subscriber_dead_messages{{{labels}}} 1"));
    }
    assert_eq!(slow.receives(1)[0].header("authorization"), "Basic bWU6aHVudGVyMg==");
    let status = bunny.server.get("/v1/subscriptions").send().text();
    assert!(![bunny.metrics(), bunny.server.log(), status].concat().contains("hunter2"));
}
