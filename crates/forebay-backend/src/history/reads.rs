//! Reading the history's tables. Memory holds one chunk at a time, beside the answer.

use std::cmp::Reverse;
use std::fmt;

use forebay_core::history::{Attempt, AttemptQuery, Incident, Period, Run, TimelineBuilder};
use forebay_core::time::Timestamp;
use rusqlite::{Connection, Result};

use super::chunks::{ATTEMPTS, INCIDENTS, SAMPLES, records, stored_level};
use super::codec::{get_attempt, get_sample, signature_test};
use crate::{Error, PAGE_BYTES_MAX, Page};

const STREAM: &str = "(SELECT id FROM streams WHERE kind = ?1 AND subject = ?2)";

/// A record's place. A page goes on with those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cursor {
    pub chunk: i64,
    pub position: usize,
}

impl Cursor {
    /// Where the query's page begins.
    pub fn of(query: &AttemptQuery) -> crate::Result<Self> {
        let Some(after) = &query.after else { return Ok(Self { chunk: i64::MAX, position: usize::MAX }) };
        let parse = |(chunk, position): (&str, &str)| {
            Some(Self { chunk: chunk.parse().ok()?, position: position.parse().ok()? })
        };
        after.split_once('-').and_then(parse).ok_or_else(Error::bad_cursor)
    }
}

impl fmt::Display for Cursor {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.chunk, self.position)
    }
}

pub fn attempts(
    db: &Connection,
    subscription: &str,
    query: &AttemptQuery,
    before: Cursor,
    limit: usize,
) -> Result<Page<Attempt>> {
    let mut chunks = db.prepare_cached(&format!(
        "SELECT id, signatures FROM chunks INDEXED BY chunks_by_stream
        WHERE stream = {STREAM} AND id <= ?3 AND last_at >= ?4 AND first_at <= ?5 ORDER BY id DESC"
    ))?;
    let mut data_of = db.prepare_cached("SELECT data FROM chunks WHERE id = ?")?;
    let (since, until) = (query.since.unwrap_or(Timestamp::MIN), query.until.unwrap_or(Timestamp::MAX));
    let mut rows = chunks.query((ATTEMPTS, subscription, before.chunk, since.as_micros(), until.as_micros()))?;
    let may_match = signature_test(query);
    let (mut items, mut bytes, mut last) = (Vec::new(), 0, before);
    while let Some(row) = rows.next()? {
        let (chunk, (signatures, _)) = (row.get(0)?, row.get_ref(1)?.as_blob()?.as_chunks());
        if !signatures.iter().any(&may_match) {
            continue;
        }
        let data: Vec<u8> = data_of.query_one([chunk], |row| row.get(0))?;
        let candidates = records(&data).zip(signatures).enumerate().filter(|(_, (_, signature))| may_match(signature));
        let candidates: Vec<_> =
            candidates.map(|(position, (record, _))| (Cursor { chunk, position }, record)).collect();
        for (cursor, record) in candidates.into_iter().rev().filter(|(cursor, _)| *cursor < before) {
            let Some(attempt) = get_attempt(record).filter(|attempt| query.matches(attempt)) else { continue };
            if items.len() >= limit || bytes >= PAGE_BYTES_MAX {
                return Ok(Page { items, next: Some(last.to_string()) });
            }
            items.push(attempt);
            (bytes, last) = (bytes + record.len() as u64, cursor);
        }
    }
    Ok(Page { items, next: None })
}

pub fn samples(db: &Connection, subscription: &str, mut builder: TimelineBuilder) -> Result<TimelineBuilder> {
    let Period { since, until } = builder.period();
    if let Some((at, level)) = stored_level(db, subscription)?.filter(|(at, _)| *at < since) {
        builder.add(&level.as_sample(at));
        return Ok(builder);
    }
    let mut chunks = db.prepare_cached(&format!(
        "SELECT data FROM chunks INDEXED BY chunks_by_stream WHERE stream = {STREAM} AND first_at <= ?4
        AND id >= coalesce((SELECT max(id) FROM chunks WHERE stream = {STREAM} AND first_at < ?3), 0) ORDER BY id"
    ))?;
    let mut rows = chunks.query((SAMPLES, subscription, since.as_micros(), until.as_micros()))?;
    while let Some(row) = rows.next()? {
        records(row.get_ref(0)?.as_blob()?).filter_map(get_sample).for_each(|sample| builder.add(&sample));
    }
    Ok(builder)
}

pub fn incidents(db: &Connection, subjects: Option<&[String]>, period: Period, limit: usize) -> Result<Vec<Incident>> {
    let chosen = if subjects.is_some() { "subject IN (SELECT value FROM json_each(?2))" } else { "?2 IS NULL" };
    let mut chunks = db.prepare_cached(&format!(
        "SELECT id, last_at FROM chunks INDEXED BY chunks_by_stream
        WHERE stream IN (SELECT id FROM streams WHERE kind = ?1 AND {chosen}) AND last_at >= ?3 AND first_at <= ?4
        ORDER BY last_at DESC"
    ))?;
    let mut data_of = db.prepare_cached("SELECT data FROM chunks WHERE id = ?")?;
    let subjects = subjects.and_then(|subjects| serde_json::to_string(subjects).ok());
    let mut rows = chunks.query((INCIDENTS, subjects, period.since.as_micros(), period.until.as_micros()))?;
    // Newest first, and so also among those of one instant.
    let mut found: Vec<Incident> = Vec::new();
    while let Some(row) = rows.next()? {
        let (chunk, last_at): (i64, i64) = (row.get(0)?, row.get(1)?);
        if found.len() >= limit && found.last().is_none_or(|oldest| oldest.at.as_micros() >= last_at) {
            break;
        }
        let data: Vec<u8> = data_of.query_one([chunk], |row| row.get(0))?;
        let incidents: Vec<Incident> =
            records(&data).filter_map(|record| serde_json::from_slice(record).ok()).collect();
        found.extend(incidents.into_iter().rev().filter(|incident| period.contains(incident.at)));
        if found.len() >= limit {
            found.sort_by_key(|incident| Reverse(incident.at));
            found.truncate(limit);
        }
    }
    found.reverse();
    found.sort_by_key(|incident| incident.at);
    Ok(found)
}

pub fn runs(db: &Connection) -> Result<Vec<Run>> {
    let run = |row: &rusqlite::Row<'_>| {
        let (started_at, last_seen_at) = (Timestamp::from_micros(row.get(0)?), Timestamp::from_micros(row.get(1)?));
        Ok(Run { started_at, last_seen_at, has_stopped: row.get(2)? })
    };
    db.prepare_cached("SELECT started_at, last_seen_at, has_stopped FROM runs ORDER BY 1")?
        .query_map([], run)?
        .collect()
}
