//! Reads lines on a thread of its own, a bounded way ahead of the server.

use std::io::{BufRead, BufReader, Read};

use forebay_core::event::BATCH_BYTES_MAX;
use tokio::sync::mpsc;

use super::entry::{Entry, EventArgs};
use super::{BYTE_ORDER_MARK, Input};

const READ_BYTES: usize = 64 * 1024;
const CHUNK_LINES_MAX: usize = 500;
const CHUNKS_AHEAD_MAX: usize = 8;

pub struct Line {
    /// From 1, counting blank lines too.
    pub number: u64,
    /// How much of the input has been read, with this line.
    pub offset: u64,
    pub entry: Entry,
}

/// A line that could not be read. Every line before it has been handed over.
pub struct Unreadable {
    pub number: u64,
    pub cause: String,
}

pub type Chunk = Result<Vec<Line>, Unreadable>;

pub fn read(input: Input, event: EventArgs) -> mpsc::Receiver<Chunk> {
    let (sender, receiver) = mpsc::channel(CHUNKS_AHEAD_MAX);
    tokio::task::spawn_blocking(move || pump(input, &event, &sender));
    receiver
}

fn pump(input: Input, event: &EventArgs, sender: &mpsc::Sender<Chunk>) -> Option<()> {
    let mut reader = BufReader::with_capacity(READ_BYTES, input.reader);
    let (mut chunk, mut raw, mut offset) = (Vec::new(), Vec::new(), 0);
    for number in 1.. {
        // Before a read that may block, so that a slow pipe holds nothing back.
        if chunk.len() == CHUNK_LINES_MAX || (!chunk.is_empty() && !reader.buffer().contains(&b'\n')) {
            sender.blocking_send(Ok(std::mem::take(&mut chunk))).ok()?;
        }
        raw.clear();
        let cause = match reader.by_ref().take(BATCH_BYTES_MAX as u64 + 1).read_until(b'\n', &mut raw) {
            Ok(0) => break,
            Ok(_) if number == 1 && is_utf16(&raw) => format!("{} is UTF-16; save it as UTF-8", input.name),
            Ok(bytes @ ..=BATCH_BYTES_MAX) => {
                offset += bytes as u64;
                let entry = body(&raw, number).map(|body| event.entry(body, Some(number)));
                chunk.extend(entry.map(|entry| Line { number, offset, entry }));
                continue;
            }
            Ok(_) => format!("it is longer than {} MiB", BATCH_BYTES_MAX >> 20),
            Err(error) => format!("cannot read {}: {error}", input.name),
        };
        return sender.blocking_send(Err(Unreadable { number, cause })).ok();
    }
    Some(())
}

/// Splitting UTF-16 at the byte of LF would cut characters in half.
fn is_utf16(start: &[u8]) -> bool {
    matches!(start, [0xff, 0xfe, 1..=0x7f, 0, ..] | [0xfe, 0xff, 0, 1..=0x7f, ..])
}

/// The line without its ending; none if it is blank.
fn body(raw: &[u8], number: u64) -> Option<&[u8]> {
    let line = raw.strip_prefix(BYTE_ORDER_MARK).filter(|_| number == 1).unwrap_or(raw);
    let line = line.strip_suffix(b"\r\n").or_else(|| line.strip_suffix(b"\n")).unwrap_or(line);
    (!line.trim_ascii().is_empty()).then_some(line)
}
