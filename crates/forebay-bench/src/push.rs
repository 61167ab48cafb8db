//! Requests like Forebay's pushes, made by hyper with nothing around it: no store, time-out or ledger.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::client::conn::http1;
use hyper::{Request, Uri};
use hyper_util::rt::TokioIo;
use tokio::net::TcpStream;

const CONNECTIONS: usize = 64;
const BODY: Bytes = Bytes::from_static(&[b'x'; 256]);

pub async fn push(url: &str, topic: &str, count: usize) -> Result<Duration> {
    let (url, began) = (url.parse()?, Instant::now());
    try_join_all((0..CONNECTIONS).map(|_| push_on_one_connection(&url, topic, count.div_ceil(CONNECTIONS)))).await?;
    Ok(began.elapsed())
}

async fn push_on_one_connection(url: &Uri, topic: &str, count: usize) -> Result<()> {
    let host = url.authority().context("the URL has no host")?.as_str();
    let stream = TcpStream::connect(host).await?;
    stream.set_nodelay(true)?;
    let (mut sender, connection) =
        http1::Builder::new().title_case_headers(true).writev(false).handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let request = Request::post(url.path())
        .header("host", host)
        .header("user-agent", "forebay/0.1.0")
        .header("content-type", "application/json")
        .header("forebay-subscription", topic)
        .header("forebay-topic", topic)
        .header("forebay-id", "7kq2m9x0ab-100000")
        .header("forebay-attempt", "1")
        .header("forebay-published-at", "2026-01-31T09:00:00.000000Z")
        .body(Full::new(BODY))?;
    for _ in 0..count {
        sender.ready().await?;
        let status = sender.send_request(request.clone()).await?.status();
        ensure!(status.is_success(), "the target answered {status}");
    }
    Ok(())
}
