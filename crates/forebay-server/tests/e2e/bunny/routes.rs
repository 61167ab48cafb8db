//! The publish and consume routes.

use std::io::Write;
use std::net::TcpStream;

use super::{BINARY, Bunny, Store, queue};
use crate::harness::{Request, json, until};

pub fn a_published_message_is_consumed_once_with_its_headers(store: Store) {
    let queue = queue();
    let bunny = Bunny::with_routes(store, &queue);
    assert_eq!(bunny.request("GET", "/").send().text(), "Hello from Bunny REST Proxy");
    let empty = r#"{"statusCode":423,"code":"ERR_QUEUE_EMPTY","error":"Locked","message":"Queue is empty"}"#;
    assert_eq!(bunny.consume(&queue).text(), empty);

    let sent = bunny.publishing(&queue, b"\0\xff").header("x-bunny-correlationid", b"caf\xe9").send();
    let id = sent.json()["messageId"].as_str().unwrap().to_owned();
    assert_eq!((sent.status, sent.header("content-type")), (201, "application/json; charset=utf-8"));
    assert_eq!(sent.text(), format!(r#"{{"contentLengthBytes":2,"messageId":"{id}"}}"#));
    assert_eq!(id.parse::<uuid::Uuid>().unwrap().get_version_num(), 4);
    (0..4).for_each(|_| drop(bunny.publish(&queue, "")));
    bunny.server.settles(&queue, &[("lag", 5)]);

    let got = bunny.consume(&queue);
    assert_eq!((got.status, &got.body[..], got.header("content-type")), (205, &b"\0\xff"[..], BINARY));
    assert_eq!((got.header("x-bunny-messageid"), got.header("x-bunny-message-count")), (&*id, "4"));
    assert_eq!(got.headers["x-bunny-correlationid"].as_bytes(), b"caf\xe9");
    assert_eq!(got.headers["x-bunny-appid"], "");
    assert_eq!([(); 5].map(|()| bunny.consume(&queue).status), [205, 205, 205, 205, 423]);
    bunny.server.settles(&queue, &[("acked", 5), ("pending", 0)]);
    bunny.measures(&format!(r#"publisher_latency_bucket{{le="+Inf",queue="{queue}",status="201"}} 5"#));
    bunny.measures(&format!(r#"consumer_latency_count{{queue="{queue}",status="423"}} 2"#));
}

pub fn requests_are_checked_in_bunnys_order_and_refused_in_its_words(store: Store) {
    let (queue, open) = (queue(), queue());
    let schema = json!({"properties": {"at": {"type": "timestamp"}}});
    let file = json!({
        "publishers": [
            {"queueName": queue, "contentType": "json", "schema": schema, "identities": ["till"]},
            {"queueName": open, "contentType": "json"},
        ],
        "consumers": [{"queueName": queue, "identities": ["audit"]}],
        "identities": [{"name": "till", "token": "till-token"}, {"name": "audit", "token": "audit-token"}],
    });
    let bunny = Bunny::start(store, file);
    let path = format!("/publish/{queue}");
    let post = || bunny.request("POST", &path);
    let signed =
        |request: Request, name, token| request.header("x-bunny-identity", name).header("x-bunny-token", token);
    let till = || signed(post(), "till", "till-token");
    let typed = |body: &str| till().header("content-type", "Application/JSON; charset=utf-8").body(body);
    let good = r#"{"at": "2026-01-31 09:00:00Z"}"#;
    let cases = [
        (post().body(vec![b' '; 1_048_577]), 413, "FST_ERR_CTP_BODY_TOO_LARGE", "Request body is too large"),
        (post().body(vec![b' '; 1_048_576]), 403, "ERR_MISSING_CREDENTIALS", "Missing credentials in headers"),
        (signed(post(), "till", ""), 403, "ERR_MISSING_CREDENTIALS", "Missing"),
        (signed(post(), "till", "till-token-"), 403, "ERR_FORBIDDEN", "Forbidden"),
        (signed(post(), "audit", "audit-token"), 403, "ERR_FORBIDDEN", "Forbidden"),
        (signed(post(), "audit", "till-token"), 403, "ERR_FORBIDDEN", "Forbidden"),
        (signed(bunny.request("GET", &format!("/consume/{queue}")), "till", "till-token"), 403, "ERR_FORBIDDEN", ""),
        (till(), 415, "ERR_CONTENT_TYPE", "Unsupported content type: %s"),
        (till().header("content-type", "text/plain"), 415, "ERR_CONTENT_TYPE", "Unsupported content type: text/plain"),
        (typed("{,"), 400, "ERR_SCHEMA_VALIDATION", "Payload schema validation failed: position: 1; ajv message: "),
        (typed(r#"{"at": "noon"}"#), 400, "ERR_SCHEMA_VALIDATION", "Payload schema"),
        (typed(&"[".repeat(100_000)), 400, "ERR_SCHEMA_VALIDATION", "Payload schema"),
        (typed(good).header("x-bunny-appid", "a".repeat(256)), 400, "ERR_INVALID_HEADER", "Header x-bunny-appid"),
        (bunny.request("GET", &format!("{path}?a=1")), 404, "", &format!("Route GET:{path}?a=1 not found")),
        (bunny.request("POST", &format!("{path}/")), 404, "", "Route POST:"),
        (bunny.request("GET", "/v1/subscriptions"), 404, "", "Route GET:"),
        (Request::new("GET", &bunny.metrics_url, "/"), 404, "", "Route GET:/ not found"),
    ];
    for (request, status, code, message) in cases {
        let body = request.send().json();
        assert_eq!((&body["statusCode"], body["code"].as_str().unwrap_or("")), (&json!(status), code), "{body}");
        assert!(body["message"].as_str().unwrap().starts_with(message), "{body}");
    }
    assert_eq!(typed(good).send().status, 201);
    let any_json = |body: &[u8]| {
        let request = bunny.request("POST", &format!("/publish/{open}")).header("content-type", "application/json");
        signed(request, "nobody", "wrong").body(body).send().status
    };
    let bodies: [&[u8]; 5] = [b" 7 ", b"\"\xff\"", b"", b"{} x", b"\xef\xbb\xbf{}"];
    assert_eq!(bodies.map(any_json), [201, 201, 400, 400, 400]);
    bunny.server.settles(&queue, &[("lag", 1)]);
}

pub fn a_confirmed_message_outlives_a_crash(store: Store) {
    let queue = queue();
    let mut bunny = Bunny::with_routes(store, &queue);
    let ids: Vec<_> = (0..20).map(|n| bunny.publish(&queue, n.to_string())).collect();
    bunny.server.kill();
    bunny.launch();
    ids.iter().for_each(|id| assert_eq!(bunny.next(&queue).header("x-bunny-messageid"), id));
}

pub fn a_message_whose_response_was_not_written_is_offered_again(store: Store) {
    // More than a socket's buffers take, and so more than Bunny's own route would let in.
    let (queue, body) = (queue(), vec![7; 12 * 1024 * 1024]);
    let file = json!({"consumers": [{"queueName": queue}]});
    let mut bunny = Bunny::prepare((store == Store::RabbitMq).then(super::amqp_url), &file);
    bunny.server.write("forebay.toml", "[server]\nmax_event_size = \"16MiB\"");
    bunny.launch();
    bunny.server.post(&format!("/v1/topics/{queue}/events")).body(&body).ok();
    bunny.server.settles(&queue, &[("lag", 1)]);

    let mut client = TcpStream::connect(bunny.url.trim_start_matches("http://")).unwrap();
    until("the message to be handed out", || {
        write!(client, "GET /consume/{queue} HTTP/1.1\r\nHost: bunny\r\n\r\n").unwrap();
        bunny.server.status(&queue)["ledger"]["pending"] == 1
    });
    drop(client);
    assert!(bunny.next(&queue).body == body);
}

pub fn queue_names_are_matched_literally(store: Store) {
    let stem = queue();
    let names = [format!("{stem}:y"), format!("{stem}/b c${{X}}")];
    let routes = names.each_ref().map(|name| json!({"queueName": name}));
    let bunny = Bunny::start(store, json!({"publishers": routes, "consumers": routes}));
    assert_eq!(bunny.publishing(&format!("{stem}ANY"), "").send().status, 404);
    for path in [format!("{stem}:y"), format!("{stem}/b%20c$%7BX%7D")] {
        bunny.publish(&path, &path);
        assert_eq!(bunny.next(&path).text(), path);
    }
}

pub fn a_property_that_no_header_can_hold_is_encoded(store: Store) {
    let queue = queue();
    let bunny = Bunny::with_routes(store, &queue);
    let event = json!({"text": "x", "attributes": {"correlation_id": "注 1"}});
    bunny.server.publish_batch(&queue, [event]);
    assert_eq!(bunny.next(&queue).header("x-bunny-correlationid"), "%E6%B3%A8 1");
}
