//! One connection, and what has become of its channel numbers.
//!
//! Once the broker has closed a channel, as it does with every refusal, lapin never opens that number again on the
//! connection: it fails with the old refusal. So such numbers are passed over, and a connection can be used up.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use lapin::{Channel, ChannelStatus, Connection, ErrorKind};
use parking_lot::Mutex;

const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);
const UNUSED_TICK: Duration = Duration::from_millis(500);

pub struct OpenConnection {
    pub connection: Connection,
    /// Of the channels that were opened; closed ones are cleared out now and then.
    channels: Mutex<Vec<ChannelStatus>>,
    lost_numbers: AtomicUsize,
}

impl OpenConnection {
    pub fn new(connection: Connection) -> Self {
        Self { connection, channels: Mutex::default(), lost_numbers: AtomicUsize::new(0) }
    }

    pub fn channel_max(&self) -> usize {
        self.connection.configuration().channel_max().into()
    }

    /// `None` if no number is left.
    pub async fn channel(&self) -> lapin::Result<Option<Channel>> {
        for _ in 0..self.channel_max() {
            match self.connection.create_channel().await {
                Ok(channel) => {
                    let mut channels = self.channels.lock();
                    if channels.len() == channels.capacity() {
                        channels.retain(ChannelStatus::connected);
                    }
                    channels.push(channel.status().clone());
                    return Ok(Some(channel));
                }
                Err(error) if matches!(error.kind(), ErrorKind::ChannelsLimitReached) => break,
                Err(error) if error.is_amqp_soft_error() => _ = self.lost_numbers.fetch_add(1, Ordering::Relaxed),
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    pub fn has_lost_half(&self) -> bool {
        2 * self.lost_numbers.load(Ordering::Relaxed) >= self.channel_max()
    }

    pub async fn close(&self) {
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, self.connection.close(200, "OK".into())).await;
    }

    /// lapin's record of the lost numbers would keep it open for ever.
    pub async fn close_once_unused(self: Arc<Self>) {
        loop {
            tokio::time::sleep(UNUSED_TICK).await;
            if Arc::strong_count(&self) == 1 && !self.channels.lock().iter().any(ChannelStatus::connected) {
                return self.close().await;
            }
        }
    }
}
