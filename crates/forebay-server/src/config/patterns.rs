//! Lists of globs over names and over hosts. A glob after `!` excludes, wherever it stands in its list, and one that
//! could never match is refused.

use std::net::{IpAddr, Ipv6Addr};

use forebay_core::names::check_name;
use globset::{Glob, GlobBuilder, GlobMatcher, GlobSet};
use url::Host;

const GLOB_MARKS: &str = "*?[]{},!^\\";
const ALTERNATIVES_MAX: usize = 256;

/// Whether it excludes, and the glob itself.
fn split(pattern: &str) -> Result<(bool, &str), String> {
    let glob = pattern.strip_prefix('!').unwrap_or(pattern);
    if !(1..=255).contains(&glob.len()) {
        return Err("a glob has 1 to 255 characters".into());
    }
    Glob::new(glob).map_err(|error| error.to_string())?;
    Ok((glob.len() < pattern.len(), glob))
}

/// Spells `{a,b}` out. The braces are known to be balanced.
pub(super) fn alternatives(glob: &str) -> Result<Vec<String>, String> {
    let (mut open, mut spelt) = (vec![glob.to_owned()], Vec::new());
    while let Some(glob) = open.pop() {
        let innermost = glob.split_once('}').and_then(|(start, after)| Some((start.rsplit_once('{')?, after)));
        match innermost {
            Some(((before, choices), after)) => {
                open.extend(choices.split(',').map(|one| [before, one, after].concat()))
            }
            None => spelt.push(glob),
        }
        if open.len() + spelt.len() > ALTERNATIVES_MAX {
            return Err(format!("its braces spell more than {ALTERNATIVES_MAX} globs"));
        }
    }
    Ok(spelt)
}

/// The first character that is neither `allowed` nor a mark of the glob where it stands.
fn stray(glob: &str, allowed: impl Fn(char) -> bool) -> Option<char> {
    let (mut braces, mut in_class) = (0, false);
    glob.chars().find(|&letter| {
        match letter {
            '[' if !in_class => in_class = true,
            ']' if in_class => in_class = false,
            '{' if !in_class => braces += 1,
            '}' if !in_class => braces -= 1,
            ',' if braces > 0 => {}
            '*' | '?' | '\\' => {}
            _ => return !in_class && !allowed(letter),
        }
        false
    })
}

fn never_matches(pattern: &str, why: &str) -> String {
    format!("{pattern:?} can never match: {why}")
}

fn set_of(globs: impl IntoIterator<Item = impl AsRef<str>>, any_case: bool) -> Result<GlobSet, String> {
    let glob = |text: &str| GlobBuilder::new(text).case_insensitive(any_case).build();
    let globs: Result<Vec<_>, _> = globs.into_iter().map(|text| glob(text.as_ref())).collect();
    globs.and_then(GlobSet::new).map_err(|error| error.to_string())
}

/// Topics or subscriptions. Letter case counts, as it does in their names.
pub struct NamePatterns {
    included: GlobSet,
    excluded: GlobSet,
}

impl NamePatterns {
    pub fn new(patterns: &[impl AsRef<str>]) -> Result<Self, String> {
        let (mut included, mut excluded) = (Vec::new(), Vec::new());
        for pattern in patterns.iter().map(AsRef::as_ref) {
            let (excludes, glob) = split(pattern)?;
            if let Some(letter) = stray(glob, |letter| check_name(&letter.to_string()).is_ok()) {
                let why = match letter {
                    ',' => "give each glob as an item of its own".into(),
                    '>' | '#' | '+' | '%' => format!("no name holds {letter:?}; the wildcard is *"),
                    _ => format!("no name holds {letter:?}"),
                };
                return Err(never_matches(pattern, &why));
            }
            if excludes { excluded.push(glob) } else { included.push(glob) }
        }
        Ok(Self { included: set_of(included, false)?, excluded: set_of(excluded, false)? })
    }

    pub fn allows(&self, name: &str) -> bool {
        self.included.is_match(name) && !self.excluded.is_match(name)
    }
}

/// Hosts, each on any port or on some. A list of nothing but exclusions allows every other host.
pub struct HostPatterns {
    hosts: GlobSet,
    /// One for each glob of `hosts`.
    rules: Vec<HostRule>,
}

struct HostRule {
    excludes: bool,
    port: Option<GlobMatcher>,
    /// `10.0.0.*` does not mean `10.0.0.example.com`.
    only_addresses: bool,
}

impl HostPatterns {
    pub fn new(patterns: &[impl AsRef<str>]) -> Result<Self, String> {
        let (mut hosts, mut rules) = (Vec::new(), Vec::new());
        for pattern in patterns.iter().map(AsRef::as_ref) {
            let (excludes, glob) = split(pattern)?;
            for glob in alternatives(glob)? {
                let (host, port) = host_and_port(&glob).map_err(|why| never_matches(pattern, &why))?;
                // `fd00:*` is a host on any port, and also the start of an IPv6 address.
                if glob.strip_suffix(":*").is_some_and(|start| u16::from_str_radix(start, 16).is_ok()) {
                    hosts.push(glob.clone());
                    rules.push(HostRule { excludes, port: None, only_addresses: true });
                }
                let only_addresses =
                    host.starts_with(|letter: char| letter.is_ascii_digit()) && !host.contains(char::is_alphabetic);
                hosts.push(host);
                rules.push(HostRule { excludes, port, only_addresses });
            }
        }
        Ok(Self { hosts: set_of(hosts, true)?, rules })
    }

    /// `host` is a name or an address, without brackets. With no `port`, the patterns' ports do not count.
    pub fn allows(&self, host: &str, port: Option<u16>) -> bool {
        let address = host.parse::<IpAddr>().ok();
        let host = address.map_or_else(|| host.trim_end_matches('.').into(), |found| found.to_canonical().to_string());
        let matching = self.hosts.matches(host).into_iter().map(|index| &self.rules[index]).filter(|rule| {
            let is_on_port = rule.port.as_ref().zip(port).is_none_or(|(glob, port)| glob.is_match(port.to_string()));
            is_on_port && (address.is_some() || !rule.only_addresses)
        });
        match matching.map(|rule| rule.excludes).max() {
            Some(is_excluded) => !is_excluded,
            None => !self.rules.is_empty() && self.rules.iter().all(|rule| rule.excludes),
        }
    }
}

/// The host as a URL's would be spelt, so that the two compare.
fn host_and_port(glob: &str) -> Result<(String, Option<GlobMatcher>), String> {
    if glob.contains("://") {
        return Err("give only the host, or HOST:PORT, without a scheme".into());
    }
    if let Some((start, _)) = glob.split_once('/') {
        let is_range = start.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
        let hint = if is_range { "; for a range of addresses, use a glob such as 10.0.*" } else { "" };
        return Err(format!("give only the host, or HOST:PORT, with no / after it{hint}"));
    }
    let in_brackets = glob.strip_prefix('[').and_then(|rest| rest.rsplit_once(']'));
    let (host, port) = match (in_brackets, glob.split_once(':')) {
        (Some((ipv6, "")), _) if ipv6.contains(':') => (ipv6_glob(ipv6)?, None),
        (Some((ipv6, rest)), _) if ipv6.contains(':') && rest.starts_with(':') => (ipv6_glob(ipv6)?, Some(&rest[1..])),
        (_, Some((_, rest))) if rest.contains(':') => (ipv6_glob(glob)?, None),
        (_, Some((host, port))) => (name_glob(host)?, Some(port)),
        (_, None) => (name_glob(glob)?, None),
    };
    Ok((host, port.map(port_glob).transpose()?))
}

fn is_literal(glob: &str) -> bool {
    !glob.contains(|letter| GLOB_MARKS.contains(letter))
}

fn ipv6_glob(glob: &str) -> Result<String, String> {
    match glob.parse::<Ipv6Addr>() {
        Ok(address) => Ok(address.to_canonical().to_string()),
        Err(_) if is_literal(glob) || stray(glob, |letter| letter.is_ascii_hexdigit() || letter == ':').is_some() => {
            Err("it is not an IPv6 address; with a port, write [ADDRESS]:PORT".into())
        }
        Err(_) if glob.split(':').any(|group| group.len() > 1 && group.starts_with('0')) => {
            Err("in a glob, write an IPv6 address without leading zeros".into())
        }
        Err(_) => Ok(glob.into()),
    }
}

fn name_glob(glob: &str) -> Result<String, String> {
    let glob = glob.trim_end_matches('.');
    if glob.is_empty() {
        return Err("it has no host; * is any".into());
    }
    if glob.starts_with('.') {
        return Err(format!("for the names under a domain, write *{glob}"));
    }
    match stray(glob, |letter| letter.is_ascii_alphanumeric() || "._-".contains(letter) || !letter.is_ascii()) {
        Some(',') => return Err("give each glob as an item of its own".into()),
        Some(letter) => return Err(format!("no host holds {letter:?}")),
        None => {}
    }
    let parsed = |text: &str| Host::parse(text).map(|host| host.to_string()).map_err(|error| error.to_string());
    if is_literal(glob) {
        return parsed(glob);
    }
    let labels = glob.split('.').map(|label| match label {
        _ if label.is_ascii() => Ok(label.to_owned()),
        _ if is_literal(label) => parsed(label),
        _ => Err("a wildcard cannot share a label with letters beyond ASCII".into()),
    });
    Ok(labels.collect::<Result<Vec<_>, _>>()?.join("."))
}

fn port_glob(glob: &str) -> Result<GlobMatcher, String> {
    let glob = match glob.parse::<u16>() {
        Ok(port @ 1..) => port.to_string(),
        _ if !is_literal(glob) && stray(glob, |letter| letter.is_ascii_digit()).is_none() => glob.into(),
        _ => return Err(format!("{glob:?} is not a port from 1 to 65535, or a glob of one")),
    };
    Glob::new(&glob).map(|glob| glob.compile_matcher()).map_err(|error| error.to_string())
}

/// A glob of the list, and an exclusion that leaves nothing of it.
pub fn overruled(patterns: &[String]) -> Option<(&str, &str)> {
    // An exclusion with only `*` that matches a glob's own text matches all that the glob does.
    let exclusions = patterns.iter().filter(|pattern| !pattern.contains(['?', '[']));
    exclusions.filter_map(|pattern| Some((pattern, Glob::new(pattern.strip_prefix('!')?).ok()?))).find_map(
        |(exclusion, glob)| {
            let glob = glob.compile_matcher();
            let covered = patterns.iter().find(|other| !other.starts_with('!') && glob.is_match(other))?;
            Some((covered.as_str(), exclusion.as_str()))
        },
    )
}

/// A glob that matches none of `names` but would in another letter case, with that name.
pub fn miscased<'a>(patterns: &'a [String], names: &[&'a str]) -> Option<(&'a str, &'a str)> {
    patterns.iter().filter(|_| !names.is_empty()).find_map(|pattern| {
        let glob = pattern.trim_start_matches('!');
        let first =
            |any_case| set_of([glob], any_case).ok().and_then(|set| names.iter().find(|name| set.is_match(name)));
        let name = first(true).filter(|_| first(false).is_none())?;
        Some((pattern.as_str(), *name))
    })
}
