//! What every TLS connection starts from.

use rustls::crypto::CryptoProvider;

pub fn crypto_provider() -> CryptoProvider {
    #[allow(deprecated, reason = "ring builds without CMake")]
    rustls::crypto::ring::default_provider()
}

/// The PEM text of the files that a back end's options name.
#[cfg(any(feature = "redis", feature = "rabbitmq"))]
pub(crate) struct TlsFiles {
    pub authority: Option<String>,
    /// A client certificate and its key.
    pub identity: Option<(String, String)>,
}

#[cfg(any(feature = "redis", feature = "rabbitmq"))]
impl TlsFiles {
    /// Also gives the broker's client, which takes no provider of its own, one to find. `scheme` is its secure one.
    pub fn load(settings: &forebay_core::settings::BackendSettings, scheme: &str) -> crate::Result<Self> {
        use crate::Error::Invalid;

        let is_secure = settings.url.expose().split_once(':').is_some_and(|(own, _)| own.eq_ignore_ascii_case(scheme));
        let read = |option: &str| {
            let Some(path) = settings.options.get(option).map(|path| path.expose()) else { return Ok(None) };
            if !is_secure {
                return Err(Invalid(format!("{option} needs a url that begins {scheme}://")));
            }
            // The value is not quoted, since someone may have put the key itself there.
            let unreadable = |error| Invalid(format!("cannot read the file that {option} names: {error}"));
            std::fs::read_to_string(path).map(Some).map_err(unreadable)
        };
        let identity = match (read("tls_cert")?, read("tls_key")?) {
            (Some(certificate), Some(key)) => Some((certificate, key)),
            (None, None) => None,
            _ => return Err(Invalid("tls_cert and tls_key go together".into())),
        };
        // An error says only that the program has chosen a provider already.
        let _ = crypto_provider().install_default();
        Ok(Self { authority: read("tls_ca")?, identity })
    }
}
