//! The channels on which one subscription holds messages, and the tags that tell their deliveries apart.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use lapin::Channel;

use super::connection::{AmqpError, AmqpResult};

/// A tag is its channel's number, followed by the broker's delivery tag in this many bits.
const DELIVERY_BITS: u32 = 44;
/// The number of the channel that holds copies of returned messages. The others count up from 0.
pub const COPIES: u64 = u64::MAX >> DELIVERY_BITS;
/// A channel holds acks back while its quorum queue is busy, and drops them if it is closed.
const EMPTY_TIME: Duration = Duration::from_secs(30);

pub const fn tag(channel: u64, delivery_tag: u64) -> u64 {
    (channel << DELIVERY_BITS) | delivery_tag
}

/// The channel's number and the delivery tag.
pub fn split(tag: u64) -> (u64, u64) {
    (tag >> DELIVERY_BITS, tag & ((1 << DELIVERY_BITS) - 1))
}

/// By number, each with when it was last in use.
#[derive(Default)]
pub struct Channels(BTreeMap<u64, (Channel, Instant)>);

impl Channels {
    pub fn insert(&mut self, number: u64, channel: Channel) {
        self.0.insert(number, (channel, Instant::now()));
    }

    pub fn get(&self, number: u64) -> AmqpResult<Channel> {
        self.0.get(&number).map(|(channel, _)| channel.clone()).ok_or_else(closed)
    }

    /// Lets go of those that have not been in use for a while, and fails if the broker has closed another.
    pub fn check(&mut self, is_in_use: impl Fn(u64) -> bool) -> AmqpResult<()> {
        self.0.retain(|number, (_, last_used)| {
            if is_in_use(*number) {
                *last_used = Instant::now();
            }
            last_used.elapsed() < EMPTY_TIME
        });
        if self.0.values().all(|(channel, _)| channel.status().connected()) { Ok(()) } else { Err(closed()) }
    }

    pub fn all(&self) -> Vec<Channel> {
        self.0.values().map(|(channel, _)| channel.clone()).collect()
    }
}

fn closed() -> AmqpError {
    AmqpError::new("RabbitMQ closed a channel, and took back its unfinished events")
}
