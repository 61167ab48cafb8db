//! The client's side of TLS: whom it trusts, and what a failed handshake means.

use std::io;
use std::net::IpAddr;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{
    AlertDescription, CertificateError, ClientConfig, DigitallySignedStruct, Error, InvalidMessage, RootCertStore,
    SignatureScheme,
};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use url::Host;
use x509_cert::Certificate;
use x509_cert::der::Decode;
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::ext::pkix::SubjectAltName;

use super::crypto_provider;
use super::error::ONLY_HTTP2;

const COMMON_NAME: ObjectIdentifier = ObjectIdentifier::new_unwrap("2.5.4.3");

pub(super) struct Tls {
    config: Arc<ClientConfig>,
    name: ServerName<'static>,
}

/// Whom a client trusts. It is costly to make, and cheap to clone.
#[derive(Clone)]
pub(super) struct Trust(Arc<ClientConfig>);

impl Trust {
    /// The system's authorities, and what is in the file.
    pub fn new(ca_file: Option<&Path>) -> Result<Self, String> {
        static SYSTEM: LazyLock<Result<Trust, String>> = LazyLock::new(|| Trust::build(None));
        if ca_file.is_some() { Self::build(ca_file) } else { SYSTEM.clone() }
    }

    fn build(ca_file: Option<&Path>) -> Result<Self, String> {
        let provider = crypto_provider();
        let verifier = Verifier::new(ca_file, provider.signature_verification_algorithms)?;
        let mut config = ClientConfig::builder_with_provider(Arc::new(provider))
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(verifier))
            .with_no_client_auth();
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(Self(Arc::new(config)))
    }
}

impl Tls {
    pub fn new(host: &Host, Trust(config): Trust) -> Result<Self, String> {
        let name = match host {
            Host::Domain(name) => ServerName::try_from(name.clone()).map_err(|error| error.to_string())?,
            Host::Ipv4(address) => IpAddr::from(*address).into(),
            Host::Ipv6(address) => IpAddr::from(*address).into(),
        };
        Ok(Self { config, name })
    }

    pub async fn handshake(&self, stream: TcpStream) -> Result<TlsStream<TcpStream>, String> {
        let connecting = TlsConnector::from(self.config.clone()).connect(self.name.clone(), stream);
        connecting.await.map_err(|error| explain(&error))
    }

    pub async fn agrees_to_http2(&self, stream: TcpStream) -> bool {
        let mut config = ClientConfig::clone(&self.config);
        config.alpn_protocols = vec![b"h2".into()];
        let stream = TlsConnector::from(Arc::new(config)).connect(self.name.clone(), stream).await;
        stream.is_ok_and(|stream| stream.get_ref().1.alpn_protocol().is_some())
    }
}

fn explain(error: &io::Error) -> String {
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(Error::AlertReceived(AlertDescription::NoApplicationProtocol)) => ONLY_HTTP2.into(),
        Some(Error::InvalidMessage(InvalidMessage::InvalidContentType)) => {
            "the host does not speak TLS on this port; its URL may need http://".into()
        }
        Some(Error::InvalidCertificate(CertificateError::UnknownIssuer)) => {
            "the host's certificate is not trusted: neither it nor its authority is known".into()
        }
        Some(_) => error.to_string(),
        None => format!("the TLS handshake was cut short: {error}"),
    }
}

/// Trusts what an authority has signed, and the very certificates in the file. The usual rules refuse a host's own
/// certificate if it is marked as an authority, as those from `openssl req -x509` are.
#[derive(Debug)]
struct Verifier {
    authorities: Arc<RootCertStore>,
    in_file: Vec<CertificateDer<'static>>,
    algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn new(ca_file: Option<&Path>, algorithms: WebPkiSupportedAlgorithms) -> Result<Self, String> {
        static SYSTEM_ROOTS: LazyLock<Arc<RootCertStore>> = LazyLock::new(|| {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            Arc::new(roots)
        });
        let (mut authorities, mut in_file) = (SYSTEM_ROOTS.clone(), Vec::new());
        if let Some(file) = ca_file {
            let unreadable = |error: &dyn std::error::Error| format!("cannot read {}: {error}", file.display());
            let text = std::fs::read(file).map_err(|error| unreadable(&error))?;
            let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&text);
            in_file =
                CertificateDer::pem_slice_iter(text).collect::<Result<_, _>>().map_err(|error| unreadable(&error))?;
            if Arc::make_mut(&mut authorities).add_parsable_certificates(in_file.iter().cloned()).0 == 0 {
                return Err(format!("{} holds no PEM certificate", file.display()));
            }
        }
        Ok(Self { authorities, in_file, algorithms })
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        presented: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        let parsed = ParsedCertificate::try_from(presented)?;
        if self.in_file.iter().any(|trusted| trusted[..] == presented[..])
            && let Ok(certificate) = Certificate::from_der(presented)
        {
            check_dates(&certificate, now)?;
            if !has_only_common_name(&certificate, name) {
                verify_server_name(&parsed, name)?;
            }
        } else {
            let algorithms = self.algorithms.all;
            verify_server_cert_signed_by_trust_anchor(&parsed, &self.authorities, intermediates, now, algorithms)
                .map_err(
                    |error| if is_self_issued(presented) { CertificateError::UnknownIssuer.into() } else { error },
                )?;
            verify_server_name(&parsed, name)?;
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn check_dates(certificate: &Certificate, time: UnixTime) -> Result<(), CertificateError> {
    let validity = certificate.tbs_certificate.validity;
    let [not_before, not_after] =
        [validity.not_before, validity.not_after].map(|date| UnixTime::since_unix_epoch(date.to_unix_duration()));
    if time < not_before {
        return Err(CertificateError::NotValidYetContext { time, not_before });
    }
    if time > not_after {
        return Err(CertificateError::ExpiredContext { time, not_after });
    }
    Ok(())
}

/// Whether it is for `name` by its subject, with no list of names to overrule that. `openssl req` adds none unasked.
fn has_only_common_name(certificate: &Certificate, name: &ServerName<'_>) -> bool {
    let (fields, name) = (&certificate.tbs_certificate, name.to_str());
    let mut subject = fields.subject.0.iter().flat_map(|part| part.0.iter());
    matches!(fields.get::<SubjectAltName>(), Ok(None))
        && subject.any(|part| part.oid == COMMON_NAME && part.value.value().eq_ignore_ascii_case(name.as_bytes()))
}

fn is_self_issued(presented: &[u8]) -> bool {
    Certificate::from_der(presented).is_ok_and(|found| found.tbs_certificate.subject == found.tbs_certificate.issuer)
}
