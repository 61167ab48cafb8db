//! `max_push_connections`, and targets that hang.

use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc;
use std::time::Duration;

use parking_lot::Mutex;

use crate::harness::*;

/// Takes connections when asked to, and says nothing unless told to.
struct SilentTarget {
    listener: TcpListener,
    streams: Vec<TcpStream>,
}

impl SilentTarget {
    fn start() -> Self {
        let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
        socket.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
        socket.listen(1024).and_then(|()| socket.set_nonblocking(true)).unwrap();
        Self { listener: socket.into(), streams: Vec::new() }
    }

    fn subscription(&self, name: &str, topic: &str, keys: &str) -> String {
        let address = self.listener.local_addr().unwrap();
        subscription(name, topic, &format!("target = 'http://{address}/'\ntimeout = '10m'\n{keys}"))
    }

    /// How many connections are open. Each whose request has come gets `answer`.
    fn serve(&mut self, answer: &[u8]) -> usize {
        let accepted = std::iter::from_fn(|| self.listener.accept().ok());
        self.streams.extend(accepted.map(|(stream, _)| stream.set_nonblocking(true).map(|()| stream).unwrap()));
        self.streams.retain_mut(|stream| {
            let mut request = [0; 4096];
            match stream.read(&mut request) {
                Ok(read) => read > 0 && (!request.starts_with(b"POST") || stream.write_all(answer).is_ok()),
                Err(error) => error.kind() == ErrorKind::WouldBlock,
            }
        });
        self.streams.len()
    }
}

#[test]
fn targets_that_hang_leave_room_for_callers_and_for_a_healthy_one() {
    for hanging in [1, 100] {
        let (mut silent, healthy) = (SilentTarget::start(), Target::start());
        let config: String =
            (0..hanging).map(|n| silent.subscription(&format!("h{n}"), "h", "concurrency = 300")).collect();
        let mut server = Server::prepare(&(config + &healthy.subscription("s", "t", "")));
        server.open_files = Some(256);
        server.launch();
        server.publish_numbers("h", 0..300, 0);
        until("the pushes that hang", || silent.serve(b"") >= 32);
        for round in 1..=3 {
            server.publish_numbers("t", 0..50, 0);
            server.settles("s", &[("acked", round * 50)]);
            server.get("/livez").ok();
        }
        until_seen("at most a quarter of the files to hang", || silent.serve(b""), |open| *open <= 64);
        assert!(healthy.pushes().iter().all(|push| push.attempt() == 1));
        assert!((0..hanging).all(|n| server.status(&format!("h{n}"))["last_error"].is_null()));
        assert!(!server.log().contains("Too many open files"));
    }
}

#[test]
fn waiting_for_a_connection_costs_no_attempt_and_none_of_the_timeout() {
    let target = Target::start();
    // Together they take longer than the time-out.
    target.respond(|_| {
        std::thread::sleep(Duration::from_millis(100));
        204
    });
    let keys = "concurrency = 60\ntimeout = '5s'\nmax_attempts = 1\nbreaker_threshold = 1";
    let server = Server::start(&format!("server.max_push_connections = 1\n{}", target.subscription("s", "t", keys)));
    server.publish_numbers("t", 0..60, 0);
    assert!(server.settles("s", &[("acked", 60)])["last_error"].is_null());
    assert_eq!((target.pushes().len(), target.most_at_once()), (60, 1));
}

const NO_CONTENT: &[u8] = b"HTTP/1.1 204 No Content\r\n\r\n";

#[test]
fn idle_connections_count_and_make_way() {
    let mut targets: Vec<_> = (0..12).map(|_| SilentTarget::start()).collect();
    let config: String = (0..12).map(|n| targets[n].subscription(&format!("s{n}"), &format!("t{n}"), "")).collect();
    let server = Server::start(&format!("server.max_push_connections = 4\n{config}"));
    let mut serve = || targets.iter_mut().map(|target| target.serve(NO_CONTENT)).sum::<usize>();
    for n in 0..12 {
        server.publish(&format!("t{n}"), json!(n));
        until("the push", || serve() > 0 && server.status(&format!("s{n}"))["ledger"]["acked"] == 1);
        let open = serve();
        assert!(open <= 4, "{open} connections are open");
    }
}

#[test]
fn subscriptions_to_one_origin_share_a_connection_which_outlasts_them() {
    let (mut target, server) = (SilentTarget::start(), Server::start(""));
    let address = target.listener.local_addr().unwrap();
    server.publish("t", json!(1));
    for n in 0..12 {
        server
            .put("/v1/subscriptions/s")
            .json(json!({"topics": ["t"], "target": format!("http://{address}/{n}")}))
            .ok();
        until("the push", || target.serve(NO_CONTENT) > 0 && server.status("s")["ledger"]["acked"] == 1);
        server.delete("/v1/subscriptions/s").ok();
        assert_eq!(target.serve(NO_CONTENT), 1);
    }
}

#[test]
fn events_that_wait_for_a_connection_are_not_in_flight_and_a_reload_raises_the_limit() {
    let target = Target::start();
    let (release, gate) = mpsc::channel::<()>();
    let gate = Mutex::new(gate);
    target.respond(move |_| gate.lock().recv().map_or(204, |()| 204));
    let config =
        |limit| format!("server.max_push_connections = {limit}\n{}", target.subscription("s", "t", "timeout = '10m'"));
    let server = Server::start(&config(4));
    server.publish_numbers("t", 0..10, 0);
    server.settles("s", &[("pending", 2), ("lag", 8)]);
    server.logs("pushes wait for connections");
    assert!(server.reload(&config(100)));
    target.receives(10);
    drop(release);
    server.settles("s", &[("acked", 10)]);
}
