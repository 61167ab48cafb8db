//! `target_networks` and the proxy. Every name resolves to hosts of the test's own.

use forebay::TargetNetworks;
use forebay::transport::Proxy;

use super::*;

pub(super) type Seen = Arc<Mutex<Vec<String>>>;

/// Answers 204, and keeps each request's head.
fn recording(socket: TcpSocket) -> (Host, Seen) {
    let seen = Seen::default();
    let heads = seen.clone();
    let host = Host::on(socket, move |mut stream, _| {
        let heads = heads.clone();
        async move {
            while let Some(head) = read_head(&mut stream).await {
                heads.lock().push(head);
                stream.write_all(NO_CONTENT).await.unwrap();
            }
        }
    });
    (host, seen)
}

/// Answers `CONNECT` with `status`, and after a 200 tunnels to `to` whatever was asked. It answers the rest with 202.
pub(super) fn proxy(status: u16, to: SocketAddr) -> (Host, Seen) {
    let seen = Seen::default();
    let heads = seen.clone();
    let host = Host::start(move |mut stream, _| {
        let heads = heads.clone();
        async move {
            while let Some(head) = read_head(&mut stream).await {
                let status = if head.starts_with("CONNECT") { status } else { 202 };
                heads.lock().push(head);
                let length = if status == 200 { "" } else { "Content-Length: 0\r\n" };
                stream.write_all(format!("HTTP/1.1 {status} X\r\n{length}\r\n").as_bytes()).await.unwrap();
                if status == 200 {
                    let mut host = TcpStream::connect(to).await.unwrap();
                    return drop(tokio::io::copy_bidirectional(&mut stream, &mut host).await);
                }
            }
        }
    });
    (host, seen)
}

pub(super) fn through(proxy: &Host, no_proxy: &[&str], network: Network) -> Network {
    let (url, no_proxy) = (format!("http://me:p%40ss@{}", proxy.address), no_proxy.iter().map(|it| it.to_string()));
    let proxy = Proxy::new(&url, &Vec::from_iter(no_proxy), network.resolver.clone()).unwrap();
    Network { proxy: Some(Arc::new(proxy)), ..network }
}

fn within(entry: &str, network: Network) -> Network {
    Network { target_networks: Some(Arc::new(TargetNetworks::new([entry]).unwrap())), ..network }
}

fn shop(host: &Host, network: Network) -> Endpoint {
    Endpoint::on_network(&format!("http://shop.test:{}/hook", host.address.port()), None, network).unwrap()
}

fn first_lines(seen: &Seen) -> Vec<String> {
    seen.lock().iter().map(|head| head.lines().next().unwrap().into()).collect()
}

#[tokio::test]
async fn each_connection_goes_only_to_an_address_that_is_allowed_when_it_is_made() {
    let (allowed, seen) = recording(reserve(2, 0));
    let (_forbidden, trespasses) = recording(reserve(3, allowed.address.port()));
    let record = Arc::new(Mutex::new(vec![loopback(3), loopback(2)]));
    let current = record.clone();
    let resolver = Resolver::new(move |_| Ok(current.lock().clone()));
    let network = Network { resolver, connection_life: Duration::ZERO, ..Network::default() };
    let endpoint = shop(&allowed, within("127.0.0.2", network));
    assert_eq!(push(&endpoint).await, Ok(204));

    *record.lock() = vec![loopback(3), "::ffff:127.0.0.3".parse().unwrap()];
    let refused = push(&endpoint).await;
    assert!(!format!("{refused:?}").contains("127."), "{refused:?}");
    fails_to_connect(refused, ConnectFailure::ForbiddenAddress, "shop.test is outside target_networks");
    assert!(!endpoint.answers_options(http::HeaderMap::new(), PATIENCE).await);
    assert_eq!((seen.lock().len(), trespasses.lock().len()), (1, 0));
}

#[tokio::test]
async fn a_proxy_is_left_to_look_up_a_name_that_nothing_restricts() {
    let (host, direct) = recording(reserve(1, 0));
    let (proxy, seen) = proxy(200, host.address);
    let endpoint = shop(&host, through(&proxy, &[], network_of(vec![])));
    assert_eq!((push(&endpoint).await, push(&endpoint).await), (Ok(202), Ok(202)));
    assert_eq!(first_lines(&seen), vec![format!("POST http://shop.test:{}/hook HTTP/1.1", host.address.port()); 2]);
    assert!(seen.lock().iter().all(|head| head.contains("Proxy-Authorization: Basic bWU6cEBzcw==")));
    assert!(direct.lock().is_empty());
}

#[tokio::test]
async fn a_proxy_is_given_the_address_that_was_judged_and_nothing_that_is_forbidden() {
    let (host, arrived) = recording(reserve(2, 0));
    let (address, port) = (host.address, host.address.port());
    let restricted =
        |proxy: &Host, entry| shop(&host, within(entry, through(proxy, &[], network_of(vec![loopback(2)]))));
    let (tunnelling, seen) = proxy(200, address);
    fails_to_connect(push(&restricted(&tunnelling, "public")).await, ConnectFailure::ForbiddenAddress, "");
    assert_eq!(push(&restricted(&tunnelling, "127.0.0.2")).await, Ok(204));
    assert_eq!(first_lines(&seen), [format!("CONNECT {address} HTTP/1.1")]);
    assert!(seen.lock()[0].contains("Proxy-Authorization: Basic"));
    let head = arrived.lock().remove(0);
    assert!(head.starts_with("POST /hook ") && head.contains(&format!("Host: shop.test:{port}")), "{head}");
    assert!(!head.contains("Proxy-Authorization"), "{head}");

    let (forwarding, seen) = proxy(403, address);
    assert_eq!(push(&restricted(&forwarding, "127.0.0.2")).await, Ok(202));
    assert_eq!(first_lines(&seen)[1], format!("POST http://{address}/hook HTTP/1.1"));
    let (guarded, _) = proxy(407, address);
    fails_to_connect(push(&restricted(&guarded, "127.0.0.2")).await, ConnectFailure::Unreachable, "CONNECT with 407");
}

#[tokio::test]
async fn no_proxy_exempts_a_host_from_the_proxy_and_not_from_the_networks() {
    let (host, _) = recording(reserve(1, 0));
    let (proxy, _) = proxy(200, host.address);
    let network = |entry| through(&proxy, &[entry], network_of(vec![loopback(1)]));
    for (entry, by_name, by_address) in
        [("test", 204, 202), ("hop.test", 202, 202), ("127.0.0.0/8", 202, 204), ("*", 204, 204)]
    {
        assert_eq!(push(&shop(&host, network(entry))).await, Ok(by_name), "{entry}");
        assert_eq!(
            push(&Endpoint::on_network(&host.url(), None, network(entry)).unwrap()).await,
            Ok(by_address),
            "{entry}"
        );
    }
    fails_to_connect(push(&shop(&host, within("public", network("*")))).await, ConnectFailure::ForbiddenAddress, "");
}

#[tokio::test]
async fn a_proxy_that_is_down_is_named_and_never_passed_by() {
    let ((host, direct), down) = (recording(reserve(1, 0)), reserve(1, 0));
    let network = network_of(vec![loopback(1)]);
    let proxy = Proxy::new(&format!("http://{}", down.local_addr().unwrap()), &[], network.resolver.clone()).unwrap();
    let endpoint = shop(&host, Network { proxy: Some(Arc::new(proxy)), ..network });
    fails_to_connect(push(&endpoint).await, ConnectFailure::Unreachable, "the proxy cannot be reached");
    assert!(direct.lock().is_empty());
}
