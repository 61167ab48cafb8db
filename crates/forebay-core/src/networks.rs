//! `target_networks`: which addresses a subscription may push to.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::{IpNet, Ipv6Net};
use iprfc::{RFC6052, RFC6890};
use url::{Host, Url};

use crate::settings::quote;

const PUBLIC: &str = "public";
/// The only part of IPv6 from which public addresses are given out (RFC 4291, 2.4).
const GLOBAL_UNICAST: Ipv6Net = Ipv6Net::new_assert(Ipv6Addr::new(0x2000, 0, 0, 0, 0, 0, 0, 0), 3);
const MAPPED_PREFIX_BITS: u8 = 96;

/// The addresses that `target_networks` allows.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TargetNetworks(Vec<Entry>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Entry {
    Public,
    Allowed(IpNet),
    Excluded(IpNet),
}

impl TargetNetworks {
    /// Each entry is `"public"`, a CIDR range or an address. A `!` before a range or an address excludes it.
    pub fn new(entries: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, String> {
        let entries: Vec<_> = entries.into_iter().map(|entry| parse_entry(entry.as_ref())).collect::<Result<_, _>>()?;
        if !entries.is_empty() && entries.iter().all(|entry| matches!(entry, Entry::Excluded(_))) {
            return Err(format!("only excludes, and so allows nothing; add {PUBLIC:?} or a range"));
        }
        Ok(Self(entries))
    }

    pub fn allows(&self, address: IpAddr) -> bool {
        let address = address.to_canonical();
        let forms = || [Some(address), translated(address).map(IpAddr::V4)].into_iter().flatten();
        let excludes = |entry: &Entry| match entry {
            Entry::Excluded(range) => forms().chain(tunnelled(address).map(IpAddr::V4)).any(|it| range.contains(&it)),
            _ => false,
        };
        let includes = |entry: &Entry| match entry {
            Entry::Public => is_public(address),
            Entry::Allowed(range) => forms().any(|form| range.contains(&form)),
            Entry::Excluded(_) => false,
        };
        // A connection to 0.0.0.0 or :: goes to this machine, whatever is said of loopback.
        !address.is_unspecified() && self.0.iter().any(includes) && !self.0.iter().any(excludes)
    }

    /// Refuses a URL whose host is an address that is not allowed, however it is spelt. A name has no address yet.
    pub(crate) fn check_literal(&self, url: &str) -> Result<(), String> {
        let address: IpAddr = match Url::parse(url).ok().as_ref().and_then(Url::host) {
            Some(Host::Ipv4(address)) => address.into(),
            Some(Host::Ipv6(address)) => address.into(),
            Some(Host::Domain(_)) | None => return Ok(()),
        };
        if self.allows(address) { Ok(()) } else { Err(format!("the address {address} is outside target_networks")) }
    }

    pub(crate) fn entries(&self) -> impl Iterator<Item = String> {
        self.0.iter().map(Entry::to_string)
    }
}

impl fmt::Display for Entry {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Public => formatter.write_str(PUBLIC),
            Self::Allowed(range) => write!(formatter, "{range}"),
            Self::Excluded(range) => write!(formatter, "!{range}"),
        }
    }
}

fn parse_entry(text: &str) -> Result<Entry, String> {
    let text = text.trim();
    match text.strip_prefix('!') {
        Some(excluded) => parse_range(excluded).map(Entry::Excluded),
        None if text.eq_ignore_ascii_case(PUBLIC) => Ok(Entry::Public),
        None => parse_range(text).map(Entry::Allowed),
    }
}

/// The standard library reads the address, since it refuses the leading zeros that others take for octal.
fn parse_range(text: &str) -> Result<IpNet, String> {
    let range = match text.split_once('/') {
        Some((address, bits)) => {
            address.parse().ok().zip(bits.parse().ok()).and_then(|(address, bits)| IpNet::new(address, bits).ok())
        }
        None => text.parse::<IpAddr>().ok().map(IpNet::from),
    };
    let range = range.ok_or_else(|| {
        format!("{} is not {PUBLIC:?}, an address, or a range such as \"10.0.0.0/8\" or \"fd00::/8\"", quote(text))
    })?;
    if range != range.trunc() {
        let (whole, address) = (range.trunc(), range.addr());
        return Err(format!("{range} has bits set past its prefix; write {whole} for the range, or {address} alone"));
    }
    // Addresses are judged in their IPv4 form, which a range of mapped ones would never contain.
    Ok(match (range.addr().to_canonical(), range) {
        (address @ IpAddr::V4(_), IpNet::V6(_)) => {
            IpNet::new(address, range.prefix_len().saturating_sub(MAPPED_PREFIX_BITS)).unwrap_or(range)
        }
        _ => range,
    })
}

/// Whether it is a unicast address of the internet: one that IANA has set aside for no special purpose. That rules
/// out 6to4, Teredo and the other forms that carry an IPv4 address to a relay.
fn is_public(address: IpAddr) -> bool {
    match (address, translated(address)) {
        (_, Some(inner)) => is_public(inner.into()),
        (IpAddr::V4(_), None) => !RFC6890.contains(&address) && !address.is_multicast(),
        (IpAddr::V6(outer), None) => {
            GLOBAL_UNICAST.contains(&outer)
                && !RFC6890.contains(&address)
                && tunnelled(address).is_none_or(|inner| is_public(inner.into()))
        }
    }
}

/// The IPv4 address that a NAT64 gateway makes of one with the well-known prefix.
fn translated(address: IpAddr) -> Option<Ipv4Addr> {
    let IpAddr::V6(outer) = address else { return None };
    RFC6052.contains(&address).then(|| last_32_bits(outer))
}

/// The IPv4 address at the end of an ISATAP address (RFC 5214, 6.1), which may have any prefix.
fn tunnelled(address: IpAddr) -> Option<Ipv4Addr> {
    let IpAddr::V6(outer) = address else { return None };
    matches!(outer.segments(), [_, _, _, _, 0 | 0x100 | 0x200 | 0x300, 0x5efe, _, _]).then(|| last_32_bits(outer))
}

fn last_32_bits(address: Ipv6Addr) -> Ipv4Addr {
    let [.., a, b, c, d] = address.octets();
    Ipv4Addr::new(a, b, c, d)
}
