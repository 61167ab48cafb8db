//! Clients that send too much, send too little, or vanish.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};

use crate::harness::*;

fn send(server: &Server, head: &str, body: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(server.address()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(&[head.replace('\n', "\r\n").as_bytes(), body].concat()).unwrap();
    stream
}

fn answer(mut stream: TcpStream) -> String {
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    answer
}

#[test]
fn a_body_declared_too_long_is_refused_before_it_is_sent() {
    let server = Server::start("");
    let head = "POST /v1/topics/t/batch HTTP/1.1\nContent-Length: 67108865\nExpect: 100-continue\n\n";
    assert!(answer(send(&server, head, b"")).starts_with("HTTP/1.1 413"));
}

#[test]
fn a_client_that_sends_it_all_anyway_still_reads_the_refusal() {
    let server = Server::start("");
    let stream = send(&server, "POST /v1/topics/t/events HTTP/1.1\nContent-Length: 20000000\n\n", &vec![0; 20_000_000]);
    assert!(answer(stream).contains("max_event_size"));
}

#[test]
fn headers_without_end_are_cut_off() {
    let server = Server::start("");
    assert!(answer(send(&server, "GET /livez HTTP/1.1\nX: ", &vec![b'x'; 200_000])).starts_with("HTTP/1.1 431"));
}

#[test]
fn half_a_body_stores_nothing() {
    let server = Server::start(&subscription("s", "t", ""));
    let stream = send(&server, "POST /v1/topics/t/events HTTP/1.1\nContent-Length: 10\n\n", b"12345");
    stream.shutdown(Shutdown::Write).unwrap();
    assert!(!answer(stream).contains("201"));
    assert_eq!(server.status("s")["ledger"]["received"], 0);
}

#[test]
fn a_client_that_vanishes_in_mid_pull_takes_nothing() {
    let server = Server::start(&subscription("s", "t", "timeout = \"1h\""));
    server.publish_numbers("t", 0..1, 0);
    // Its ack shows when the pull has begun to wait.
    let body = json!({"wait": "5m", "ack": receipts(&server.take("s", 1))}).to_string();
    let head = format!("POST /v1/subscriptions/s/pull HTTP/1.1\nContent-Length: {}\n\n", body.len());
    let stream = send(&server, &head, body.as_bytes());
    server.settles("s", &[("acked", 1)]);
    stream.shutdown(Shutdown::Write).unwrap();
    assert_eq!(answer(stream), "");
    server.publish_numbers("t", 1..2, 0);
    assert_eq!(server.take("s", 1)[0]["attempt"], 1);
}

#[test]
#[cfg(target_os = "linux")]
fn ten_thousand_stalled_connections_take_bounded_memory_and_hold_up_nobody() {
    forebay_server::http::listener::raise_open_file_limit();
    let mut server = Server::start(&subscription("s", "t", ""));
    let heads =
        ["", "GET /livez HTTP/1.1\nX-Unfinished: ", "POST /v1/topics/t/batch HTTP/1.1\nContent-Length: 60000000\n\n{"];
    let stalled: Vec<_> = heads.iter().cycle().take(10_000).map(|head| send(&server, head, b"")).collect();
    server.publish_numbers("t", 0..1, 0);
    assert_eq!(numbers(&server.drain("s")), [0]);
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.trim().strip_suffix(" kB")).unwrap();
    assert!(peak.parse::<u64>().unwrap() < 400 * 1024, "{peak} kB for {} connections", stalled.len());
    server.stop();
}
