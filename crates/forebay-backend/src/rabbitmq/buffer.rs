//! Messages that have arrived and wait to be used. AMQP limits a consumer by count alone, so those beyond a few
//! megabytes wait in scratch files.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::Arc;

use forebay_core::event::Event;

use super::message::{Arrival, Incoming};
use crate::codec::{pack, unpack};
use crate::{Error, Result};

const MEMORY_BYTES_MAX: u64 = 8 * 1024 * 1024;
const MEMORY_EVENTS_MAX: usize = 16_384;
/// A file goes once all its events have been read.
const FILE_BYTES_MAX: u64 = 64 * 1024 * 1024;

enum Stored {
    InMemory(Box<Event>),
    InFile { file: Arc<File>, offset: u64, length: usize },
}

pub struct Buffer {
    items: VecDeque<(Arrival, Stored)>,
    /// How many of the messages without an id have each fingerprint.
    unnamed: HashMap<u64, u32>,
    bytes: u64,
    bytes_in_memory: u64,
    events_in_memory: usize,
    directory: PathBuf,
    /// The file being filled, and its length.
    open: Option<(Arc<File>, u64)>,
}

fn scratch_error(error: io::Error) -> Error {
    Error::Unavailable(format!("cannot use a scratch file for messages from RabbitMQ: {error}"))
}

impl Buffer {
    pub fn new(directory: PathBuf) -> Self {
        let (items, unnamed) = Default::default();
        Self { items, unnamed, bytes: 0, bytes_in_memory: 0, events_in_memory: 0, directory, open: None }
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Oldest first.
    pub fn peek(&self) -> impl Iterator<Item = &Arrival> {
        self.items.iter().map(|(arrival, _)| arrival)
    }

    pub fn has_unnamed(&self, fingerprint: u64) -> bool {
        self.unnamed.contains_key(&fingerprint)
    }

    pub fn push(&mut self, Incoming { arrival, event }: Incoming) -> Result<()> {
        let size = event.size();
        let stored = if self.bytes_in_memory + size > MEMORY_BYTES_MAX || self.events_in_memory == MEMORY_EVENTS_MAX {
            self.spill(&pack(&event)).map_err(scratch_error)?
        } else {
            self.bytes_in_memory += size;
            self.events_in_memory += 1;
            Stored::InMemory(Box::new(event))
        };
        if arrival.is_unnamed {
            *self.unnamed.entry(arrival.fingerprint).or_default() += 1;
        }
        self.bytes += size;
        self.items.push_back((arrival, stored));
        Ok(())
    }

    fn spill(&mut self, packed: &[u8]) -> io::Result<Stored> {
        let (file, offset) = match self.open.take().filter(|(_, length)| *length < FILE_BYTES_MAX) {
            Some(open) => open,
            None => {
                std::fs::create_dir_all(&self.directory)?;
                (Arc::new(tempfile::tempfile_in(&self.directory)?), 0)
            }
        };
        (&*file).seek(SeekFrom::Start(offset))?;
        (&*file).write_all(packed)?;
        self.open = Some((file.clone(), offset + packed.len() as u64));
        Ok(Stored::InFile { file, offset, length: packed.len() })
    }

    /// Up to `max` messages, stopping once their bodies reach `max_bytes`.
    pub fn take(&mut self, max: usize, max_bytes: u64) -> Result<Vec<Incoming>> {
        let (mut taken, before) = (Vec::new(), self.bytes);
        while taken.len() < max && before - self.bytes < max_bytes {
            let Some((arrival, stored)) = self.items.pop_front() else { break };
            let event = match stored {
                Stored::InMemory(event) => {
                    self.bytes_in_memory -= event.size();
                    self.events_in_memory -= 1;
                    *event
                }
                Stored::InFile { file, offset, length } => {
                    let mut packed = vec![0; length];
                    let read = (&*file).seek(SeekFrom::Start(offset)).and_then(|_| (&*file).read_exact(&mut packed));
                    read.map_err(scratch_error)?;
                    unpack(&packed)?
                }
            };
            if arrival.is_unnamed
                && let Entry::Occupied(mut count) = self.unnamed.entry(arrival.fingerprint)
            {
                *count.get_mut() -= 1;
                if *count.get() == 0 {
                    count.remove();
                }
            }
            self.bytes -= event.size();
            taken.push(Incoming { arrival, event });
        }
        if self.items.is_empty() {
            self.open = None;
            self.items.shrink_to(MEMORY_EVENTS_MAX);
            self.unnamed.shrink_to(MEMORY_EVENTS_MAX);
        }
        Ok(taken)
    }

    /// Puts Forebay's own messages in the order of their stamps. Other programs' keep their positions.
    pub fn restore_order(&mut self) {
        let are_own: Vec<bool> = self.peek().map(|arrival| arrival.stamp.is_some()).collect();
        if !are_own.contains(&true) {
            return;
        }
        if !are_own.contains(&false) {
            return self.items.make_contiguous().sort_unstable_by_key(|(arrival, _)| (arrival.stamp, arrival.tag));
        }
        let (mut own, foreign): (Vec<_>, Vec<_>) = self.items.drain(..).partition(|item| item.0.stamp.is_some());
        own.sort_by_key(|item| item.0.stamp);
        let (mut own, mut foreign) = (own.into_iter(), foreign.into_iter());
        self.items =
            are_own.into_iter().filter_map(|is_own| if is_own { own.next() } else { foreign.next() }).collect();
    }
}

#[cfg(test)]
mod tests {
    use forebay_core::event::NewEvent;
    use forebay_core::time::Timestamp;

    use super::*;

    fn message(tag: u8, size: usize, stamp: Option<i64>) -> Incoming {
        let event = NewEvent::new(vec![tag; size]).stored("id".into(), 0, Timestamp::from_micros(1));
        let arrival = Arrival { tag: tag.into(), stamp: stamp.map(Timestamp::from_micros), ..Arrival::default() };
        Incoming { arrival, event }
    }

    #[test]
    fn large_bodies_leave_memory_and_come_back_whole() {
        const SIZE: usize = 1024 * 1024;
        let directory = tempfile::tempdir().unwrap();
        let mut buffer = Buffer::new(directory.path().into());
        (0..80).for_each(|tag| buffer.push(message(tag, SIZE, None)).unwrap());
        assert_eq!(buffer.bytes_in_memory, MEMORY_BYTES_MAX);
        for tag in 0..80 {
            assert!(buffer.take(10, 1).unwrap().remove(0).event == message(tag, SIZE, None).event);
        }
        assert_eq!((buffer.bytes(), buffer.bytes_in_memory), (0, 0));
    }

    #[test]
    fn restoring_order_moves_only_stamped_messages() {
        let mut buffer = Buffer::new(PathBuf::new());
        for (tag, stamp) in [(1, Some(30)), (2, None), (3, Some(10)), (4, None), (5, Some(20))] {
            buffer.push(message(tag, 0, stamp)).unwrap();
        }
        buffer.restore_order();
        assert_eq!(buffer.peek().map(|arrival| arrival.tag).collect::<Vec<_>>(), [3, 2, 5, 4, 1]);
    }
}
