use forebay::transport::crypto_provider;
use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair, date_time_ymd};
use rustls::ServerConfig;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::Acceptor;
use tokio_rustls::{LazyConfigAcceptor, TlsAcceptor};

use super::*;

const AUTHORITY: IsCa = IsCa::Ca(BasicConstraints::Unconstrained);

struct Identity {
    certificate: rcgen::Certificate,
    key: KeyPair,
}

fn params(common_name: &str, names: &[&str], is_ca: IsCa) -> CertificateParams {
    let mut params = CertificateParams::new(Vec::from_iter(names.iter().map(|name| name.to_string()))).unwrap();
    params.distinguished_name.push(DnType::CommonName, common_name);
    params.is_ca = is_ca;
    params
}

impl Identity {
    fn self_signed(params: CertificateParams) -> Self {
        let key = KeyPair::generate().unwrap();
        Self { certificate: params.self_signed(&key).unwrap(), key }
    }

    fn config(&self, protocols: &[&str]) -> Arc<ServerConfig> {
        let key = PrivateKeyDer::try_from(self.key.serialize_der()).unwrap();
        let builder = ServerConfig::builder_with_provider(Arc::new(crypto_provider()));
        let builder = builder.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
        let mut config = builder.with_single_cert(vec![self.certificate.der().clone()], key).unwrap();
        config.alpn_protocols = protocols.iter().map(|protocol| protocol.as_bytes().into()).collect();
        Arc::new(config)
    }

    fn host(&self, protocols: &[&str]) -> Host {
        let acceptor = TlsAcceptor::from(self.config(protocols));
        Host::start(move |stream, _| {
            let accepting = acceptor.accept(stream);
            async {
                if let Ok(stream) = accepting.await {
                    answer_all(stream, 204).await;
                }
            }
        })
    }

    async fn push_trusting_itself(&self) -> Result<u16, TransportError> {
        push_trusting(&self.host(&[]), &self.certificate.pem()).await
    }
}

/// Calls the host `shop.test`.
async fn push_trusting(host: &Host, pem: &str) -> Result<u16, TransportError> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, pem).unwrap();
    let url = format!("https://shop.test:{}/hook", host.address.port());
    push(&Endpoint::on_network(&url, Some(file.path()), network_of(vec![loopback(1)])).unwrap()).await
}

fn shop() -> Identity {
    Identity::self_signed(params("shop", &["shop.test"], AUTHORITY))
}

#[tokio::test]
async fn a_self_signed_certificate_is_trusted_for_its_own_name_and_dates() {
    for is_ca in [AUTHORITY, IsCa::NoCa, IsCa::ExplicitNoCa] {
        let with = |change: fn(&mut CertificateParams), names: &[&str]| {
            let mut params = params("shop.test", names, is_ca);
            change(&mut params);
            Identity::self_signed(params)
        };
        assert_eq!(with(|_| {}, &["shop.test"]).push_trusting_itself().await, Ok(204));
        let faults = [
            (with(|_| {}, &["other.test"]), "not valid for name"),
            (with(|params| params.not_after = date_time_ymd(2001, 1, 1), &["shop.test"]), "expired"),
            (with(|params| params.not_before = date_time_ymd(3001, 1, 1), &["shop.test"]), "not valid yet"),
        ];
        for (identity, phrase) in faults {
            fails_to_connect(identity.push_trusting_itself().await, ConnectFailure::Tls, phrase);
        }
    }
}

#[tokio::test]
async fn a_trusted_certificate_without_a_list_of_names_is_for_its_common_name() {
    assert_eq!(Identity::self_signed(params("Shop.test", &[], AUTHORITY)).push_trusting_itself().await, Ok(204));
    let other = Identity::self_signed(params("other.test", &[], AUTHORITY));
    fails_to_connect(other.push_trusting_itself().await, ConnectFailure::Tls, "not valid for name");
}

#[tokio::test]
async fn another_self_signed_certificate_for_the_same_name_is_not_trusted() {
    let sent = push_trusting(&shop().host(&[]), &shop().certificate.pem()).await;
    fails_to_connect(sent, ConnectFailure::Tls, "certificate is not trusted");
}

#[tokio::test]
async fn an_authority_vouches_for_the_names_that_it_signed_however_its_file_was_saved() {
    let authority_params = params("authority", &[], AUTHORITY);
    let authority = Identity::self_signed(authority_params.clone());
    let issuer = Issuer::new(authority_params, &authority.key);
    let host = |names: &[&str]| {
        let key = KeyPair::generate().unwrap();
        let certificate = params("shop.test", names, IsCa::NoCa).signed_by(&key, &issuer).unwrap();
        Identity { certificate, key }.host(&["h2", "http/1.1"])
    };
    let pem = format!("\u{feff}{}", authority.certificate.pem().replace('\n', "\r\n"));
    assert_eq!(push_trusting(&host(&["shop.test"]), &pem).await, Ok(204));
    for names in [&["other.test"][..], &[]] {
        fails_to_connect(push_trusting(&host(names), &pem).await, ConnectFailure::Tls, "not valid for name");
    }
}

#[tokio::test]
async fn a_host_without_tls_is_named_as_such() {
    let host = Host::start(|mut stream, _| async move {
        stream.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n").await.unwrap();
        read_head(&mut stream).await;
    });
    fails_to_connect(push_trusting(&host, &shop().certificate.pem()).await, ConnectFailure::Tls, "http://");
}

#[tokio::test]
async fn a_host_that_speaks_only_http2_is_named_as_such_however_it_refuses() {
    let identity = shop();
    let pem = identity.certificate.pem();
    fails_to_connect(push_trusting(&identity.host(&["h2"]), &pem).await, ConnectFailure::Tls, "only HTTP/2");

    // As OpenSSL can: with no protocol in common, the handshake goes on without one.
    for greeting in [HTTP2_GREETING, b""] {
        let (with_h2, without) = (identity.config(&["h2"]), identity.config(&[]));
        let host = Host::start(move |stream, _| {
            let (with_h2, without) = (with_h2.clone(), without.clone());
            async move {
                let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await.unwrap();
                let offers_h2 = start.client_hello().alpn().unwrap().any(|protocol| protocol == b"h2");
                if let Ok(mut stream) = start.into_stream(if offers_h2 { with_h2 } else { without }).await {
                    read_head(&mut stream).await;
                    let _ = stream.write_all(greeting).await;
                }
            }
        });
        breaks(push_trusting(&host, &pem).await, "only HTTP/2");
    }
}

#[tokio::test]
async fn through_a_proxy_the_certificate_is_still_that_of_the_name() {
    let (identity, file) = (shop(), tempfile::NamedTempFile::new().unwrap());
    std::fs::write(&file, identity.certificate.pem()).unwrap();
    let host = identity.host(&[]);
    let (proxy, seen) = guards::proxy(200, host.address);
    let push_to = async |name: &str| {
        let (url, network) = (format!("https://{name}/hook"), guards::through(&proxy, &[], network_of(vec![])));
        push(&Endpoint::on_network(&url, Some(file.path()), network).unwrap()).await
    };
    assert_eq!(push_to("shop.test").await, Ok(204));
    assert!(seen.lock()[0].starts_with("CONNECT shop.test:443 HTTP/1.1\r\n"), "{seen:?}");
    fails_to_connect(push_to("other.test").await, ConnectFailure::Tls, "certificate");
}
