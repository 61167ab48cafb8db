use std::io;
use std::net::Ipv6Addr;
use std::sync::mpsc;

use tokio::time::timeout;

use super::*;
use crate::until;

fn by_name(port: u16, network: Network) -> Endpoint {
    Endpoint::on_network(&format!("http://shop.test:{port}/hook"), None, network).unwrap()
}

/// Fills the socket's queue, so that the kernel drops further attempts to connect, as a firewall does.
async fn drop_packets(socket: TcpSocket) -> impl Sized {
    let listener = socket.listen(0).unwrap();
    let (address, mut queued) = (listener.local_addr().unwrap(), Vec::new());
    while let Ok(stream) = timeout(Duration::from_millis(200), TcpStream::connect(address)).await {
        queued.push(stream.unwrap());
    }
    (listener, queued)
}

#[tokio::test]
async fn each_way_of_not_connecting_is_told_apart() {
    let unknown = Network { resolver: Resolver::new(|_| Err(io::Error::other("no such name"))), ..Network::default() };
    fails_to_connect(push(&by_name(80, unknown)).await, ConnectFailure::Dns, "shop.test: no such name");
    fails_to_connect(push(&by_name(80, network_of(vec![]))).await, ConnectFailure::Dns, "no address");

    let socket = reserve(1, 0);
    let endpoint = by_name(socket.local_addr().unwrap().port(), network_of(vec![loopback(1)]));
    fails_to_connect(push(&endpoint).await, ConnectFailure::Refused, "refused");
    let _firewall = drop_packets(socket).await;
    let sent = endpoint.send_repeatable(request, Duration::from_secs(1)).await;
    fails_to_connect(sent, ConnectFailure::Unreachable, "timed out");
}

#[tokio::test]
async fn the_address_that_works_is_found_behind_those_that_refuse_or_hang() {
    let host = Host::on(reserve(4, 0), |stream, _| answer_all(stream, 204));
    let port = host.address.port();
    let (_refusing, _firewall) = (reserve(2, port), drop_packets(reserve(3, port)).await);
    // Where the machine has no IPv6, binding fails and so does connecting.
    let _refusing_ipv6 = TcpSocket::new_v6().inspect(|socket| drop(socket.bind((Ipv6Addr::LOCALHOST, port).into())));
    let addresses = vec![Ipv6Addr::LOCALHOST.into(), loopback(3), loopback(2), loopback(4)];
    assert_eq!(push(&by_name(port, network_of(addresses))).await, Ok(204));
}

#[tokio::test]
async fn when_no_address_works_the_error_names_each() {
    let refusing = reserve(2, 0);
    let port = refusing.local_addr().unwrap().port();
    let _firewall = drop_packets(reserve(3, port)).await;
    let endpoint = by_name(port, network_of(vec![loopback(3), loopback(2)]));
    let error = endpoint.send_repeatable(request, Duration::from_secs(2)).await.map(drop);
    fails_to_connect(error.clone(), ConnectFailure::Refused, "127.0.0.2: Connection refused");
    fails_to_connect(error, ConnectFailure::Refused, "127.0.0.3: timed out");
}

#[tokio::test]
async fn an_address_that_takes_requests_and_never_answers_goes_behind_the_others() {
    let (taken, mut was_taken) = tokio::sync::mpsc::unbounded_channel();
    let silent = Host::on(reserve(2, 0), move |stream, _| {
        taken.send(stream).unwrap();
        async {}
    });
    let port = silent.address.port();
    let _healthy = Host::on(reserve(3, port), |stream, _| answer_all(stream, 204));
    let endpoint = by_name(port, network_of(vec![loopback(2), loopback(3)]));
    let _stream = tokio::select! {
        answer = push(&endpoint) => panic!("{answer:?}"),
        stream = was_taken.recv() => stream,
    };
    assert_eq!(timeout(PATIENCE, push(&endpoint)).await, Ok(Ok(204)));
}

#[tokio::test]
async fn a_changed_record_is_followed_though_the_connection_is_never_idle() {
    let old = Host::on(reserve(2, 0), |stream, _| answer_all(stream, 200));
    let _new = Host::on(reserve(3, old.address.port()), |stream, _| answer_all(stream, 201));
    let record = Arc::new(Mutex::new(loopback(2)));
    let current = record.clone();
    let resolver = Resolver::new(move |_| Ok(vec![*current.lock()]));
    let endpoint = by_name(
        old.address.port(),
        Network { resolver, connection_life: Duration::from_millis(100), ..Network::default() },
    );
    assert_eq!(push(&endpoint).await, Ok(200));
    *record.lock() = loopback(3);
    timeout(PATIENCE, async { while push(&endpoint).await.unwrap() != 201 {} }).await.unwrap();
}

#[test]
fn lookups_that_hang_hold_one_thread_for_their_name_and_none_of_tokios() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().max_blocking_threads(1).build().unwrap();
    let (_release, gate) = mpsc::channel::<()>();
    let (gate, lookups) = (Mutex::new(gate), Arc::new(Mutex::new(0)));
    let counted = lookups.clone();
    let resolver = Resolver::new(move |name| {
        if name == "hangs.test" {
            *counted.lock() += 1;
            let _ = gate.lock().recv();
        }
        Ok(vec![loopback(1)])
    });
    runtime.block_on(async {
        let network = Network { resolver, ..Network::default() };
        let host = Host::start(|stream, _| answer_all(stream, 204));
        let url = format!("http://hangs.test:{}/", host.address.port());
        let hanging = Endpoint::on_network(&url, None, network.clone()).unwrap();
        for _ in 0..2 {
            let pushes = (0..600).map(|_| hanging.send_repeatable(request, Duration::from_millis(20)));
            for result in futures_util::future::join_all(pushes).await {
                fails_to_connect(result, ConnectFailure::Dns, "timed out");
            }
        }
        assert_eq!(push(&by_name(host.address.port(), network)).await, Ok(204));
        timeout(PATIENCE, tokio::task::spawn_blocking(|| {})).await.unwrap().unwrap();
        until(|| format!("one lookup, not {lookups:?}"), || (*lookups.lock() == 1).then_some(())).await;
    });
}

#[tokio::test]
async fn names_that_hang_hold_up_neither_a_known_name_nor_a_new_one_of_another_domain() {
    let (_release, gate) = mpsc::channel::<()>();
    let gate = Mutex::new(gate);
    let resolver = Resolver::new(move |name| {
        if name.starts_with("hangs") {
            let _ = gate.lock().recv();
            return Ok(Vec::new());
        }
        Ok(vec![loopback(1)])
    });
    let (network, host) =
        (Network { resolver, ..Network::default() }, Host::start(|stream, _| answer_all(stream, 204)));
    let named = |name: &str| {
        Endpoint::on_network(&format!("http://{name}:{}/", host.address.port()), None, network.clone()).unwrap()
    };
    let hang = async |name: fn(usize) -> String| {
        let endpoints: Vec<_> = (0..1000).map(|n| named(&name(n))).collect();
        let pushes = endpoints.iter().map(|endpoint| endpoint.send_repeatable(request, Duration::from_millis(20)));
        for result in futures_util::future::join_all(pushes).await {
            fails_to_connect(result, ConnectFailure::Dns, "timed out");
        }
    };
    hang(|n| format!("hangs-{n}.down.test")).await;
    assert_eq!(push(&named("shop.test")).await, Ok(204));
    hang(|n| format!("hangs-{n}.test")).await;
    assert_eq!(push(&named("shop.test")).await, Ok(204));
}
