//! Who may use a route.

use std::fmt;

use http::HeaderMap;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::headers::{IDENTITY, TOKEN, read};
use super::refusal::Refusal;

#[derive(Clone)]
pub struct Identity {
    name: String,
    /// Of the token: equal in length whatever is compared with it.
    digest: [u8; 32],
}

impl Identity {
    pub fn new(name: String, token: &str) -> Self {
        Self { name, digest: Sha256::digest(token).into() }
    }
}

impl fmt::Debug for Identity {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.name)
    }
}

/// A route's identities. With none it is open to all.
#[derive(Clone, Debug)]
pub struct Gate(Vec<Identity>);

impl Gate {
    pub fn new(admitted: Vec<Identity>) -> Self {
        Self(admitted)
    }

    pub fn is_open(&self) -> bool {
        self.0.is_empty()
    }

    pub fn admit(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        if self.is_open() {
            return Ok(());
        }
        let (name, token) = read(headers, &IDENTITY).zip(read(headers, &TOKEN)).ok_or(Refusal::MissingCredentials)?;
        let caller = Identity::new(name, &token);
        let matches = |known: &Identity| bool::from(known.digest.ct_eq(&caller.digest)) & (known.name == caller.name);
        if self.0.iter().fold(false, |found, known| found | matches(known)) { Ok(()) } else { Err(Refusal::Forbidden) }
    }
}
