//! Reading the history. Memory holds a few chunks at a time, beside the answer.

use forebay_core::history::{Attempt, AttemptQuery, Incident, Period, Run, TimelineBuilder};
use forebay_core::time::Timestamp;

use crate::history::{Cursor, get_attempt, get_sample, signature_part, signature_test, unpacked};
use crate::postgres::database::{Columns, Sql, signed};
use crate::{PAGE_BYTES_MAX, Page, Result};

const ATTEMPT_CHUNKS_PER_READ: i64 = 64;
const SAMPLE_CHUNKS_PER_READ: i64 = 1000;
/// Each server records the findings that it sees, so this many rows are read for each incident that is wanted.
const REPEATS_EXPECTED: usize = 4;

const ATTEMPTS: &str = "
    SELECT reach, signatures, data FROM {schema}.history_chunks
    WHERE kind = 'attempts' AND subject = $1 AND reach <= $2 AND last_at >= $3 AND first_at <= $4
        AND position($5 IN signatures) > 0
    ORDER BY reach DESC LIMIT $6";

pub async fn attempts(
    db: &impl Sql,
    subscription: &str,
    query: &AttemptQuery,
    before: Cursor,
    limit: usize,
) -> Result<Page<Attempt>> {
    let since = query.since.unwrap_or(Timestamp::MIN).as_micros();
    let until = query.until.unwrap_or(Timestamp::MAX).as_micros();
    let (may_match, part) = (signature_test(query), signature_part(query));
    let (mut items, mut bytes, mut last, mut reach) = (Vec::new(), 0, before, before.chunk);
    loop {
        let rows =
            db.query(ATTEMPTS, &[&subscription, &reach, &since, &until, &part, &ATTEMPT_CHUNKS_PER_READ]).await?;
        for row in &rows {
            let (chunk, signatures, data): (i64, Vec<u8>, Vec<u8>) = (row.column(0)?, row.column(1)?, row.column(2)?);
            let candidates = unpacked(&data).zip(signatures.as_chunks().0).enumerate();
            let candidates: Vec<_> = candidates.filter(|(_, (_, signature))| may_match(signature)).collect();
            for (position, (record, _)) in candidates.into_iter().rev() {
                let cursor = Cursor { chunk, position };
                let found = get_attempt(record).filter(|attempt| cursor < before && query.matches(attempt));
                let Some(attempt) = found else { continue };
                if items.len() >= limit || bytes >= PAGE_BYTES_MAX {
                    return Ok(Page { items, next: Some(last.to_string()) });
                }
                items.push(attempt);
                (bytes, last) = (bytes + record.len() as u64, cursor);
            }
            reach = chunk - 1;
        }
        if (rows.len() as i64) < ATTEMPT_CHUNKS_PER_READ {
            return Ok(Page { items, next: None });
        }
    }
}

pub async fn samples(db: &impl Sql, subscription: &str, mut builder: TimelineBuilder) -> Result<TimelineBuilder> {
    let Period { since, until } = builder.period();
    let sql = "SELECT coalesce(max(reach), 0) FROM {schema}.history_chunks
        WHERE kind = 'samples' AND subject = $1 AND first_at < $2";
    let mut from: i64 = db.query_one(sql, &[&subscription, &since.as_micros()]).await?.column(0)?;
    let sql = "SELECT reach, data FROM {schema}.history_chunks
        WHERE kind = 'samples' AND subject = $1 AND reach >= $2 AND first_at <= $3 ORDER BY reach LIMIT $4";
    let mut read_until = Timestamp::MIN;
    loop {
        let rows = db.query(sql, &[&subscription, &from, &until.as_micros(), &SAMPLE_CHUNKS_PER_READ]).await?;
        // Rows that were merged since the last read bring samples that it had.
        let had_until = read_until;
        for row in &rows {
            let data: Vec<u8> = row.column(1)?;
            for sample in unpacked(&data).filter_map(get_sample).filter(|sample| sample.at > had_until) {
                builder.add(&sample);
                read_until = sample.at;
            }
            from = row.column::<i64>(0)? + 1;
        }
        if (rows.len() as i64) < SAMPLE_CHUNKS_PER_READ {
            return Ok(builder);
        }
    }
}

pub async fn incidents(
    db: &impl Sql,
    subjects: Option<Vec<String>>,
    period: Period,
    limit: usize,
) -> Result<Vec<Incident>> {
    let sql = "SELECT data FROM {schema}.history_chunks
        WHERE kind = 'incidents' AND ($1 IS NULL OR subject = ANY ($1)) AND last_at >= $2 AND first_at <= $3
        ORDER BY last_at DESC, reach DESC LIMIT $4";
    let rows = signed(limit.saturating_mul(REPEATS_EXPECTED));
    let rows = db.query(sql, &[&subjects, &period.since.as_micros(), &period.until.as_micros(), &rows]).await?;
    let mut found: Vec<Incident> = Vec::new();
    for row in rows.iter().rev() {
        found.extend(unpacked(&row.column::<Vec<u8>>(0)?).filter_map(|record| serde_json::from_slice(record).ok()));
    }
    found.retain(|incident| period.contains(incident.at));
    found.sort_by_key(|incident| incident.at);
    Incident::drop_repeats(&mut found);
    found.drain(..found.len().saturating_sub(limit));
    Ok(found)
}

pub async fn runs(db: &impl Sql) -> Result<Vec<Run>> {
    let rows =
        db.query("SELECT started_at, last_seen_at, has_stopped FROM {schema}.history_runs ORDER BY 1", &[]).await?;
    let runs = rows
        .iter()
        .map(|row| Ok(Run { started_at: row.time(0)?, last_seen_at: row.time(1)?, has_stopped: row.column(2)? }));
    Ok(Run::merged(runs.collect::<Result<_>>()?))
}
