//! An event's id is its entry's id, then its topic's tag, and then a suffix if it lies in a key's own stream.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use compact_str::{CompactString, format_compact};
use forebay_core::time::Timestamp;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::broker::TIMES_FROM_MILLIS;
use crate::clock;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct EntryId {
    pub time: u64,
    pub sequence: u64,
}

impl EntryId {
    /// An id before this one is a producer's own number and no time.
    pub const TIMES_FROM: Self = Self { time: TIMES_FROM_MILLIS.unsigned_abs(), sequence: 0 };
    const CLOCK_SKEW_MAX: Duration = Duration::from_secs(86_400);

    /// The least id of an entry added at or after `time`.
    pub fn at(time: Timestamp) -> Self {
        Self { time: time.as_millis().unsigned_abs(), sequence: 0 }
    }

    /// When the entry was added, or else `now` if its id does not say.
    pub fn published_at(self, now: Timestamp) -> Timestamp {
        let time = Timestamp::from_millis(i64::try_from(self.time).unwrap_or(i64::MAX));
        if self >= Self::TIMES_FROM && time <= now + Self::CLOCK_SKEW_MAX { time } else { now }
    }

    pub fn published(self) -> Timestamp {
        self.published_at(clock::now())
    }

    pub fn successor(self) -> Self {
        Self { sequence: self.sequence.saturating_add(1), ..self }
    }

    /// The end of a range that stops just short of this id, as `XRANGE` takes it.
    pub fn bound_before(self) -> CompactString {
        match self.sequence.checked_sub(1) {
            Some(sequence) => format_compact!("{}", Self { sequence, ..self }),
            None => format_compact!("{}", self.time.saturating_sub(1)),
        }
    }
}

impl fmt::Display for EntryId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.time, self.sequence)
    }
}

impl FromStr for EntryId {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (time, sequence) = text.split_once('-').unwrap_or((text, ""));
        Ok(Self { time: time.parse()?, sequence: sequence.parse()? })
    }
}

impl Serialize for EntryId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for EntryId {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        CompactString::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// Names one of a topic's streams: empty for the base stream, and `:KEY`, percent-encoded, for a key's.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Suffix(CompactString);

impl Suffix {
    pub const BASE: Self = Self(CompactString::const_new(""));
    const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_');

    pub fn of_key(key: &[u8]) -> Self {
        Self(format_compact!(":{}", percent_encode(key, Self::ESCAPED)))
    }

    /// From text that a script has handed back.
    pub fn from_script(text: &str) -> Self {
        Self(text.into())
    }

    pub fn key(&self) -> Option<CompactString> {
        Some(percent_decode_str(self.0.strip_prefix(':')?).decode_utf8_lossy().into())
    }

    pub fn stream(&self, base: &str) -> Vec<u8> {
        base.bytes().chain(percent_decode_str(&self.0)).collect()
    }

    /// An entry's name within its topic. Earlier releases used it as the event's id.
    pub fn plain_id(&self, entry: impl fmt::Display) -> CompactString {
        format_compact!("{entry}{}", self.0)
    }
}

/// How a topic's events are named, as `naming.lua` describes it.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Naming {
    tag: Option<CompactString>,
    plain_through: EntryId,
    key_tag: Option<CompactString>,
    keys_plain_through: EntryId,
}

impl Naming {
    const TAG_LENGTH: usize = 10;

    pub fn event_id(&self, entry: EntryId, suffix: &Suffix) -> CompactString {
        let (tag, plain_through) = match suffix.0.is_empty() {
            true => (&self.tag, self.plain_through),
            false => (&self.key_tag, self.keys_plain_through),
        };
        match tag {
            Some(tag) if entry > plain_through => format_compact!("{entry}-{tag}{}", suffix.0),
            _ => suffix.plain_id(entry),
        }
    }
}

/// An id, cut before its suffix.
pub fn split(id: &str) -> (&str, &str) {
    id.split_at(id.find(':').unwrap_or(id.len()))
}

/// Reads an id that a user gave, with any tag or none; only the spelling that events have is accepted.
pub fn parse(id: &str) -> Option<(EntryId, Suffix)> {
    let (start, written_suffix) = split(id);
    let is_tag = |tag: &str| tag.len() == Naming::TAG_LENGTH && tag.bytes().all(|byte| byte.is_ascii_hexdigit());
    let tagged = start.rsplit_once('-').filter(|(entry, tag)| entry.contains('-') && is_tag(tag));
    let written_entry = tagged.map_or(start, |(entry, _)| entry);
    let entry: EntryId = written_entry.parse().ok()?;
    let key = written_suffix.strip_prefix(':').map(|key| percent_decode_str(key).collect::<Vec<u8>>());
    let suffix = key.map_or(Suffix::BASE, |key| Suffix::of_key(&key));
    let is_spelt_right = entry.to_string() == written_entry && suffix.0 == written_suffix;
    (is_spelt_right && entry.time < u64::MAX).then_some((entry, suffix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_names_its_stream_whatever_the_key() {
        let suffix = Suffix::of_key("a/b é%".as_bytes());
        let id = suffix.plain_id("17-3");
        assert_eq!(id, "17-3:a%2Fb%20%C3%A9%25");
        assert_eq!(parse(&id), Some((EntryId { time: 17, sequence: 3 }, suffix.clone())));
        assert_eq!((suffix.key().unwrap().as_str(), suffix.stream("t")), ("a/b é%", "t:a/b é%".into()));
    }

    #[test]
    fn only_entries_after_an_earlier_releases_have_a_tag() {
        let naming =
            Naming { tag: Some("0123456789".into()), plain_through: "17-3".parse().unwrap(), ..Naming::default() };
        for (sequence, id) in [(3, "17-3"), (4, "17-4-0123456789")] {
            let entry = EntryId { time: 17, sequence };
            assert_eq!((naming.event_id(entry, &Suffix::BASE).as_str(), parse(id)), (id, Some((entry, Suffix::BASE))));
        }
    }

    #[test]
    fn other_spellings_are_no_ids() {
        for text in
            ["", "17", "17-", "+17-3", "017-3", "17-3-", "17-3-abc", "17-3:a b", "17-3:%61", "99999999999999999999-0"]
        {
            assert_eq!(parse(text), None, "{text}");
        }
    }

    #[test]
    fn an_id_that_is_no_time_counts_as_published_now() {
        let now = Timestamp::from_millis(1_800_000_000_000);
        let published = |time| EntryId { time, sequence: 0 }.published_at(now).as_millis();
        assert_eq!(
            [1, 1_700_000_000_000, u64::MAX].map(published),
            [now.as_millis(), 1_700_000_000_000, now.as_millis()]
        );
    }
}
