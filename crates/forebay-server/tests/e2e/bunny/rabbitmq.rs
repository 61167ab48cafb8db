//! What only a broker can do: go away, lose a queue, and have other clients.

use super::{Bunny, Store, amqp_url, queue};
use crate::harness::{Cable, Neighbour, Target, json, until};

#[test]
fn without_its_broker_it_answers_502_and_then_recovers() {
    let (cable, target, queue, pulled) = (Cable::lay(&amqp_url()), Target::start(), queue(), queue());
    let file = json!({
        "publishers": [{"queueName": queue}],
        "consumers": [{"queueName": pulled}],
        "subscribers": [{"queueName": queue, "target": target.url}],
    });
    let mut bunny = Bunny::prepare(Some(cable.url.clone()), &file);
    bunny.launch();
    for round in ["down at the start", "cut later"] {
        assert_eq!(bunny.publishing(&queue, "refused").send().json()["code"], "ERR_QUEUE_DOWN");
        until("consume to fail", || bunny.consume(&pulled).json()["code"] == "ERR_QUEUE_DOWN_GET");
        cable.set_whole(true);
        until("a publish to succeed", || bunny.publishing(&queue, round).send().status == 201);
        until("its push", || target.pushes().iter().any(|push| push.body == round));
        until("consume to work", || bunny.consume(&pulled).status == 423);
        cable.set_whole(false);
    }
}

#[test]
fn a_deleted_queue_is_made_again_and_its_subscriber_resumes() {
    let (neighbour, target, queue) = (Neighbour::connect(), Target::start(), queue());
    let file =
        json!({"publishers": [{"queueName": queue}], "subscribers": [{"queueName": queue, "target": target.url}]});
    let bunny = Bunny::start(Store::RabbitMq, file);
    bunny.publish(&queue, "before");
    bunny.server.settles(&queue, &[("acked", 1), ("pending", 0)]);
    neighbour.delete(&queue);
    bunny.publish(&queue, "after");
    assert_eq!(target.receives(2)[1].body, "after");
}

#[test]
fn queues_are_shared_with_other_clients() {
    let (neighbour, ours, theirs) = (Neighbour::connect(), queue(), queue());
    neighbour.declare(&theirs, Some("quorum"));
    let routes = json!([{"queueName": ours}, {"queueName": theirs}]);
    let bunny = Bunny::start(Store::RabbitMq, json!({"publishers": routes, "consumers": routes}));

    let request = bunny.publishing(&ours, "x").header("x-bunny-correlationid", "c-1").header("x-bunny-appid", "till");
    let id = request.header("x-bunny-persistent", "false").ok()["messageId"].as_str().unwrap().to_owned();
    neighbour.declare(&ours, None);
    let properties = neighbour.get(&ours).properties;
    let texts = [properties.message_id(), properties.correlation_id(), properties.app_id(), properties.content_type()];
    assert_eq!(texts.map(|text| text.as_ref().unwrap().as_str()), [&id, "c-1", "till", super::BINARY]);
    bunny.publishing(&ours, "y").header("x-bunny-persistent", "False").ok();
    assert_eq!((*properties.delivery_mode(), *neighbour.get(&ours).properties.delivery_mode()), (Some(1), Some(2)));

    (0..10).for_each(|n| neighbour.send(&theirs, &n.to_string()));
    let first = bunny.next(&theirs);
    assert_eq!((first.text().as_str(), first.header("x-bunny-messageid"), first.header("content-type")), ("0", "", ""));
    (0..5).for_each(|_| drop(neighbour.get(&theirs)));
}

#[test]
fn any_of_several_servers_answers_the_consume_route() {
    let queue = queue();
    let servers = [(); 2].map(|()| Bunny::with_routes(Store::RabbitMq, &queue));
    for bunny in &servers {
        let id = bunny.publish(&queue, b"\0\xff");
        let got = bunny.next(&queue);
        assert_eq!((&got.body[..], got.header("x-bunny-messageid")), (&b"\0\xff"[..], &*id));
    }
    servers[0].server.settles(&queue, &[("acked", 2), ("pending", 0)]);
}
