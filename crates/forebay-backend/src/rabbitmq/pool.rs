//! As many connections as the channels need, since the broker allows each only so many.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use lapin::Channel;
use parking_lot::Mutex;

use super::connection::{AmqpError, AmqpResult, CLOSED, Endpoint, ManagedConnection, call};
use super::open_connection::OpenConnection;

const CONNECTIONS_MAX: usize = 1000;
/// A subscription's share of its connection: one channel for its lease, and the rest for its topics.
const CHANNELS_PER_SUBSCRIPTION: usize = 4;
const ALARM_TICK: Duration = Duration::from_millis(250);
const PROBE_EVERY: Duration = Duration::from_secs(3);

struct Member {
    connection: Arc<ManagedConnection>,
    subscriptions: usize,
}

#[derive(Default)]
struct Members {
    all: Vec<Member>,
    /// Which of them holds each subscription's lease.
    assigned: HashMap<String, usize>,
    closed: bool,
}

impl Members {
    fn assign(&mut self, subscription: &str, index: usize) {
        self.unassign(subscription);
        self.assigned.insert(subscription.into(), index);
        self.all[index].subscriptions += 1;
    }

    fn unassign(&mut self, subscription: &str) {
        if let Some(index) = self.assigned.remove(subscription) {
            self.all[index].subscriptions -= 1;
        }
    }
}

pub struct ConnectionPool {
    endpoint: Endpoint,
    name: &'static str,
    pub first: Arc<ManagedConnection>,
    members: Mutex<Members>,
    /// For channels that are soon closed, often by a refusal, which would use up the numbers of the others.
    spare: Arc<ManagedConnection>,
}

impl ConnectionPool {
    pub fn new(endpoint: Endpoint, name: &'static str) -> Self {
        let first = Arc::new(ManagedConnection::new(endpoint.clone(), name));
        let all = vec![Member { connection: first.clone(), subscriptions: 0 }];
        let spare = Arc::new(ManagedConnection::new(endpoint.clone(), name));
        Self { endpoint, name, first, spare, members: Mutex::new(Members { all, ..Members::default() }) }
    }

    /// The connection at `index`, which is added if it is the next.
    fn member(&self, members: &mut Members, index: usize) -> AmqpResult<Arc<ManagedConnection>> {
        if members.closed {
            return Err(AmqpError::new(CLOSED));
        }
        if index == CONNECTIONS_MAX {
            return Err(AmqpError::new(format!("{index} connections have no channel left; raise channel_max")));
        }
        if index == members.all.len() {
            let connection = Arc::new(ManagedConnection::new(self.endpoint.clone(), self.name));
            members.all.push(Member { connection, subscriptions: 0 });
        }
        Ok(members.all[index].connection.clone())
    }

    /// Tries `preferred`, then those that are connected, and connects another only when all of those are full.
    async fn open(&self, preferred: Option<usize>) -> AmqpResult<(usize, Channel)> {
        let (count, live, others) = {
            let all = &self.members.lock().all;
            let (live, others): (Vec<usize>, Vec<usize>) =
                (0..all.len()).partition(|index| all[*index].connection.is_connected());
            (all.len(), live, others)
        };
        let mut order = preferred.into_iter().chain(live.into_iter().rev()).chain(others);
        let mut added = count..;
        call(async move {
            loop {
                let index = order.next().or_else(|| added.next()).unwrap_or(CONNECTIONS_MAX);
                let connection = self.member(&mut self.members.lock(), index)?;
                if let Some(channel) = connection.channel(OpenConnection::has_lost_half).await? {
                    return AmqpResult::Ok((index, channel));
                }
            }
        })
        .await
    }

    /// A channel for a few calls, which closes when it is dropped. Any refusal by the broker closes it too.
    pub async fn channel(&self) -> AmqpResult<Channel> {
        call(self.spare.channel(|_| true)).await?.ok_or_else(|| AmqpError::new("RabbitMQ allows no channel"))
    }

    /// The same, for one that is kept.
    pub async fn lasting_channel(&self) -> AmqpResult<Channel> {
        Ok(self.open(None).await?.1)
    }

    /// A channel beside the subscription's lease if there is room, so that the broker takes both back at once.
    pub async fn channel_for(&self, subscription: &str) -> AmqpResult<Channel> {
        let assigned = self.members.lock().assigned.get(subscription).copied();
        Ok(self.open(assigned).await?.1)
    }

    /// The channel for a subscription's lease. Its connection is the subscription's until [`Self::unassign`].
    pub async fn assign(&self, subscription: &str) -> AmqpResult<Channel> {
        let most = (self.first.get().await?.channel_max() / CHANNELS_PER_SUBSCRIPTION).max(1);
        let chosen = {
            let mut members = self.members.lock();
            let with_room = members.all.iter().position(|member| member.subscriptions < most);
            let chosen = members.assigned.get(subscription).copied().or(with_room).unwrap_or(members.all.len());
            self.member(&mut members, chosen)?;
            members.assign(subscription, chosen);
            chosen
        };
        let (index, channel) = self.open(Some(chosen)).await.inspect_err(|_| self.unassign(subscription))?;
        self.members.lock().assign(subscription, index);
        Ok(channel)
    }

    pub fn unassign(&self, subscription: &str) {
        self.members.lock().unassign(subscription);
    }

    pub fn is_blocked(&self) -> bool {
        self.members.lock().all.iter().any(|member| member.connection.is_blocked())
    }

    /// Returns once an alarm has blocked one of the connections.
    pub async fn blocked(&self) {
        while !self.is_blocked() {
            tokio::time::sleep(ALARM_TICK).await;
        }
    }

    /// Keeps closing the connections that the broker has stopped reading, so that new ones are made.
    pub async fn replace_unread(&self) {
        loop {
            tokio::time::sleep(PROBE_EVERY).await;
            let all = Vec::from_iter(self.members.lock().all.iter().map(|member| member.connection.clone()));
            join_all(all.iter().map(|connection| connection.close_if_unread())).await;
        }
    }

    pub async fn close(&self) {
        let all: Vec<Arc<ManagedConnection>> = {
            let mut members = self.members.lock();
            members.closed = true;
            members.all.iter().map(|member| member.connection.clone()).chain([self.spare.clone()]).collect()
        };
        join_all(all.into_iter().map(|connection| async move { connection.close().await })).await;
    }
}
