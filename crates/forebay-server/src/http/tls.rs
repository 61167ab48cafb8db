//! The server's certificate, which a reload can replace.

use std::path::Path;
use std::sync::Arc;

use parking_lot::RwLock;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::TlsAcceptor;

/// Clones share the certificate.
#[derive(Clone)]
pub struct Tls(Arc<RwLock<Arc<ServerConfig>>>);

impl Tls {
    pub fn load(cert: &Path, key: &Path) -> Result<Self, String> {
        let chain: Vec<CertificateDer<'_>> = CertificateDer::pem_file_iter(cert)
            .and_then(Iterator::collect)
            .map_err(|error| format!("tls_cert: cannot read {}: {error}", cert.display()))?;
        if chain.is_empty() {
            return Err(format!("tls_cert: {} holds no PEM certificate", cert.display()));
        }
        // The parser's other errors quote the file.
        let private_key = PrivateKeyDer::from_pem_file(key).map_err(|error| match error {
            rustls::pki_types::pem::Error::Io(error) => format!("tls_key: cannot read {}: {error}", key.display()),
            _ => format!("tls_key: {} holds no unencrypted PEM private key", key.display()),
        })?;
        let mut config = ServerConfig::builder_with_provider(Arc::new(forebay::transport::crypto_provider()))
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, private_key))
            .map_err(|error| format!("tls_key: {} does not go with {}: {error}", key.display(), cert.display()))?;
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Self(Arc::new(RwLock::new(Arc::new(config)))))
    }

    /// New connections get `other`'s certificate.
    pub fn replace(&self, other: &Self) {
        let config = other.0.read().clone();
        *self.0.write() = config;
    }

    pub(super) fn acceptor(&self) -> TlsAcceptor {
        self.0.read().clone().into()
    }
}
