//! A chunk: consecutive events of one topic and one commit, stored as one row.

use forebay_core::clock::ClockOffset;
use forebay_core::event::Event;
use forebay_core::feed::{LogPosition, Seq};
use forebay_core::time::Timestamp;

use super::id::IdEpoch;
use crate::Result;
use crate::codec::{self, Content, Record, get_number, get_time, put_number, put_time};
use crate::error::damaged;

/// Large enough that rows cost little, and small enough to read for the sake of one event.
const BYTES_MAX: usize = 32 * 1024;
/// Bounds the walk to one event.
const EVENTS_MAX: u64 = 256;
const TRAILER_BYTES_MAX: usize = 96;

/// What a chunk's events have in common.
#[derive(Clone, Copy, Debug)]
pub struct Header {
    pub topic: i64,
    pub epoch: IdEpoch,
    pub partitions: u32,
    pub published_at: Timestamp,
    pub start: LogPosition,
    pub end: LogPosition,
}

/// `data` is the records, the header, the header's length in one byte, and a checksum.
pub struct Chunk {
    pub header: Header,
    pub data: Vec<u8>,
    /// How far store time was ahead of its stamps. It is stored in `stamp_offsets`.
    pub offset: ClockOffset,
}

impl Chunk {
    /// `None` if the data is not intact.
    pub fn parse(data: Vec<u8>, offset: ClockOffset) -> Option<Self> {
        let (&length, content) = codec::verified(&data)?.split_last()?;
        let input = &mut content.get(content.len().checked_sub(length.into())?..)?;
        let header = Header {
            topic: get_number(input)?.cast_signed(),
            epoch: IdEpoch(get_number(input)?),
            partitions: get_number(input)?.try_into().ok()?,
            start: LogPosition { seq: get_number(input)?, bytes: get_number(input)? },
            end: LogPosition { seq: get_number(input)?, bytes: get_number(input)? },
            published_at: get_time(input)?,
        };
        Some(Self { header, data, offset })
    }

    /// When its events were published, in store time.
    pub fn stored_at(&self) -> Timestamp {
        self.header.published_at + self.offset
    }

    pub fn holds(&self, seq: Seq) -> bool {
        (self.header.start.seq..self.header.end.seq).contains(&seq)
    }

    /// The position before each event, and that after the last.
    pub fn positions(&self) -> impl Iterator<Item = LogPosition> {
        let mut position = self.header.start;
        std::iter::once(position).chain(self.records().map(move |(seq, record)| {
            position = LogPosition { seq: seq + 1, bytes: position.bytes + record.body.len() as u64 };
            position
        }))
    }

    /// Steps forward through its events, decoding only those that are asked for. `seq`s must rise.
    pub fn events(&self) -> impl FnMut(Seq) -> Result<Event> {
        let (ids, mut records) = (self.header.epoch.ids(), self.records());
        move |seq| {
            let (_, record) =
                records.find(|(at, _)| *at == seq).ok_or_else(|| damaged("a chunk holds too few events"))?;
            let mut event = record.decode().ok_or_else(|| damaged(format!("event {seq} cannot be decoded")))?;
            event.id = ids.of(seq);
            event.partitions = self.header.partitions;
            event.published_at = self.header.published_at;
            Ok(event)
        }
    }

    pub fn keys_from(&self, from: Seq) -> impl Iterator<Item = Option<&[u8]>> {
        self.records().skip_while(move |(seq, _)| *seq < from).map(|(_, record)| record.key())
    }

    fn records(&self) -> impl Iterator<Item = (Seq, Record<'_>)> {
        let mut input = self.data.as_slice();
        (self.header.start.seq..self.header.end.seq).zip(std::iter::from_fn(move || Record::split_from(&mut input)))
    }
}

/// A chunk that is still being filled.
pub struct ChunkBuilder {
    header: Header,
    data: Vec<u8>,
    scratch: Vec<u8>,
}

impl ChunkBuilder {
    /// `header.end` equals its `start`.
    pub fn new(header: Header) -> Self {
        Self { header, data: Vec::with_capacity(BYTES_MAX), scratch: Vec::new() }
    }

    pub fn has_room_for(&self, content: &Content<'_>) -> bool {
        let expected = self.scratch.len() + content.body.len() + TRAILER_BYTES_MAX;
        self.data.len() + expected <= BYTES_MAX && self.header.end.seq - self.header.start.seq < EVENTS_MAX
    }

    /// Returns the position after the event.
    pub fn push(&mut self, content: &Content<'_>) -> LogPosition {
        content.encode(&mut self.scratch, &mut self.data);
        self.header.end.seq += 1;
        self.header.end.bytes += content.body.len() as u64;
        self.header.end
    }

    pub fn finish(self, offset: ClockOffset) -> Chunk {
        let Self { header, mut data, .. } = self;
        let Header { topic, epoch, partitions, published_at, start, end } = header;
        let records = data.len();
        data.reserve_exact(TRAILER_BYTES_MAX);
        for number in [topic.cast_unsigned(), epoch.0, partitions.into(), start.seq, start.bytes, end.seq, end.bytes] {
            put_number(&mut data, number);
        }
        put_time(&mut data, published_at);
        data.push((data.len() - records) as u8);
        codec::put_checksum(&mut data);
        // A copy rather than a shrink, which an allocator may ignore: the cache counts lengths.
        Chunk { header, offset, data: if data.len() < data.capacity() / 2 { data.as_slice().into() } else { data } }
    }
}
