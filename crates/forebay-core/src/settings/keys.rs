//! Every key of a topic, a subscription and the engine. The reference page is printed from these rows.

use std::time::Duration;

use super::attribute_globs::Globs;
use super::key::Key;
use super::kinds::*;
use super::labels::Labels;
use super::network::{DirectHosts, Networks, PROXY};
use super::push::{Headers, Statuses, TARGET};
use super::schedule::Schedule;
use super::signing::SIGNING_SECRET;
use super::store::STORE;
use super::{
    CreateTopics, Durability, EngineSettings, Overflow, RecordAttempts, Resume, Start, SubscriptionSettings,
    TopicSettings,
};
use crate::event::BATCH_BYTES_MAX;
use crate::key;
use crate::memory::MAX_MEMORY_MIN;
use crate::retry::{Backoff, DeadLetterPolicy};

pub const PARTITIONS_MAX: u32 = 10_000;
pub const CONCURRENCY_MAX: u32 = 100_000;
pub const BATCH_SIZE_MAX: u32 = 10_000;
pub const ATTEMPTS_MAX: u32 = 1_000_000;

const MOMENT: Duration = Duration::from_millis(1);
const DAY: Duration = Duration::from_secs(86_400);
const YEAR: Duration = Duration::from_secs(365 * 86_400);
const CENTURY: Duration = Duration::from_secs(36_500 * 86_400);

const EVENTS: Limit<Count<u64>> = Limit(Count(1..=1_000_000_000_000));
const BYTES: Limit<Size> = Limit(Size(1..=1 << 50));
const AGE: Span = Span(MOMENT..=CENTURY);

const CREATE_TOPICS: Word<CreateTopics> =
    Word(&[("any", CreateTopics::Any), ("declared", CreateTopics::Declared), ("never", CreateTopics::Never)]);
pub(super) const DURABILITY: Word<Durability> =
    Word(&[("memory", Durability::Memory), ("disk", Durability::Disk), ("replicated", Durability::Replicated)]);
const START: Word<Start> = Word(&[("earliest", Start::Earliest), ("latest", Start::Latest)]);
const RESUME: Word<Resume> = Word(&[("strict", Resume::Strict), ("latest", Resume::Latest)]);
const RECORD_ATTEMPTS: Word<RecordAttempts> =
    Word(&[("failures", RecordAttempts::Failures), ("all", RecordAttempts::All), ("none", RecordAttempts::None)]);
const OVERFLOW: Word<Overflow> =
    Word(&[("block", Overflow::Block), ("drop-oldest", Overflow::DropOldest), ("drop-newest", Overflow::DropNewest)]);
const DEAD_LETTER: Word<DeadLetterPolicy> = Word(&[
    ("dlq", DeadLetterPolicy::Dlq),
    ("discard", DeadLetterPolicy::Discard),
    ("requeue", DeadLetterPolicy::Requeue),
]);
pub const BACKOFF: Word<Backoff> = Word(&[
    ("constant", Backoff::Constant),
    ("constant-random", Backoff::ConstantRandom),
    ("linear", Backoff::Linear),
    ("linear-random", Backoff::LinearRandom),
    ("exponential", Backoff::Exponential),
    ("exponential-random", Backoff::ExponentialRandom),
]);

#[rustfmt::skip]
pub static ENGINE: &[Key<EngineSettings>] = &[
    key!("store", store, STORE, "embedded",
        "Where definitions, findings and the audit are kept, and the default back end of topics. Servers can share \
         PostgreSQL or Redis. A URL makes the back end `store`. `--store` and `FOREBAY_STORE` beat it."),
    key!("create_topics", create_topics, CREATE_TOPICS, "any",
        "`any`: whoever first publishes or subscribes creates the topic. `declared`: only topics that are declared \
         exist. `never`: broker topics are someone else's to create, and subscriptions wait for them."),
    key!("publish_timeout", publish_timeout, Span(Duration::ZERO..=DAY), "5s",
        "How long a blocked publish waits before 429."),
    key!("shutdown_grace", shutdown_grace, Span(Duration::ZERO..=DAY), "25s",
        "How long deliveries in flight may finish at a stop."),
    key!("rate_window", rate_window, Span(Duration::from_millis(100)..=DAY), "60s",
        "The span of rates, growth and forecasts."),
    key!("max_push_connections", max_push_connections, Optional(Count(1..=crate::connections::LIMIT_MAX)), "",
        "Connections to targets, in use or idle, over all subscriptions. By default a quarter of the limit on open \
         files, and never over half."),
    key!("target_networks", target_networks, Optional(Networks), "",
        "Where subscriptions made over HTTP may push, judged by the resolved address of each connection; `!` before a \
         range excludes it. By default, anywhere."),
    key!("proxy", proxy, Optional(PROXY), "",
        "An HTTP proxy for pushes."),
    key!("no_proxy", no_proxy, DirectHosts, "",
        "Targets that are pushed to without the proxy. A domain covers the names under it."),
    key!("record_retention", record_retention, AGE, "7d",
        "How long attempts and timelines are kept."),
    key!("record_max_bytes", record_max_bytes, Size(64 * 1024..=1 << 50), "1GiB",
        "The size of the file that holds them. The subscription that holds the most loses its oldest records."),
    key!("max_event_size", max_event_size, Size(1..=BATCH_BYTES_MAX as u64), "1MiB",
        "The largest body that a publish may have."),
    key!("max_memory", max_memory, Optional(Size(MAX_MEMORY_MIN..=1 << 40)), "",
        "The memory for connections, requests, answers and deliveries together. By default 512MiB, or 32 times \
         `max_event_size` if that is more."),
];

#[rustfmt::skip]
pub static TOPIC: &[Key<TopicSettings>] = &[
    key!("backend", backend, NAME, "embedded",
        "`embedded`, or the name of a `[backends.NAME]` table. By default the server's `store`."),
    key!("durability", durability, Optional(DURABILITY), "",
        "What a publish waits for. By default `disk` on the embedded store and PostgreSQL, `replicated` on Kafka and \
         RabbitMQ, and what the server gives on Redis."),
    key!("replication_factor", replication_factor, Optional(Count(1..=32u32)), "",
        "Copies of a broker topic that Forebay creates."),
    key!("partitions", partitions, Count(1..=PARTITIONS_MAX), "6",
        "A key always maps to one partition. The count can grow while live, and never shrinks."),
    key!("retention", retention, OrForever(AGE), "7d",
        "A deadline: older events go, read or not. Dead letters stay until they are purged."),
    key!("max_events", max_events, EVENTS, "",
        "Trims events beyond this count once every subscription has finished them."),
    key!("max_bytes", max_bytes, BYTES, "",
        "Trims events beyond this size once every subscription has finished them."),
    key!("dedup_window", dedup_window, AGE, "24h",
        "How long an idempotency key is remembered."),
    key!("schema", schema, Optional(Document), "",
        "The path of a JSON file, or the schema as a table. An event that fails it gets 422."),
    key!("expect_every", expect_every, Limit(AGE), "",
        "Silence longer than this is a finding."),
    key!("broker_name", broker_name, Optional(TEXT), "",
        "The topic's name at the broker, where it differs."),
    key!("field", field, TEXT, "data",
        "Redis: the entry's field that holds the body."),
    key!("key_index", key_index, Optional(TEXT), "",
        "Redis: a set of keys, each with a stream `TOPIC:KEY` that belongs to this topic. `{topic}` in it stands for \
         the topic's name."),
    key!("queue", queue, Flag, "false",
        "RabbitMQ: the topic is the queue of its name, for one subscription, rather than an exchange."),
];

#[rustfmt::skip]
pub static SUBSCRIPTION: &[Key<SubscriptionSettings>] = &[
    key!("topics", topics, List(NAME), "",
        "Required. Each topic flows on its own."),
    key!("target", target, Optional(TARGET), "",
        "Where to push. Without a target, consumers pull."),
    key!("headers", headers, Headers, "",
        "Added to each push. Forebay's own headers cannot be replaced."),
    SIGNING_SECRET,
    key!("forward_attributes", forward_attributes, Optional(Globs), "",
        "The attributes that a push carries; `!` before a glob excludes. By default, all."),
    key!("target_ca", target_ca, Optional(PATH), "",
        "A PEM file to trust beside the system's authorities: others, or the target's self-signed certificate."),
    key!("profile", profile, Optional(NAME), "",
        "A built-in or custom bundle of these keys."),
    key!("group", group, Optional(TEXT), "",
        "The consumer group's or queue's name at a broker, where it is not the subscription's."),
    key!("start", start, START, "earliest",
        "Where a new subscription begins. It applies once."),
    key!("match", matching, Limit(Matching), "",
        "Only events with all these attributes are delivered; others count as filtered. A final `*` in a value \
         matches any rest. It comes before `filter`, and is indexed on the embedded store and PostgreSQL."),
    key!("filter", filter, Optional(FILTER), "",
        "An event that it rejects, or fails on, counts as filtered."),
    key!("order_by", order_by, ORDER, "key",
        "Events of a topic that share this value go one at a time, in order. Others run in parallel."),
    key!("concurrency", concurrency, Optional(Count(1..=CONCURRENCY_MAX)), "",
        "The most requests in flight (by default 32), or for pull the most events leased (by default 10000)."),
    key!("adaptive", adaptive, Flag, "false",
        "Lowers the concurrency while the target struggles."),
    key!("batch_size", batch_size, Count(1..=BATCH_SIZE_MAX), "100",
        "Events read at a time, and a pull's default `max`."),
    key!("push_batch", push_batch, Count(1..=BATCH_SIZE_MAX), "1",
        "Above 1, a push carries up to this many events, in the shape of a pull's answer."),
    key!("rate_limit", rate_limit, Limit(Rate(0.000_01..=100_000_000.0)), "",
        "Events a second."),
    key!("timeout", timeout, Span(MOMENT..=YEAR), "30s",
        "Of a push or a handler; for pull, the default lease."),
    key!("retry_schedule", retry.retry_schedule, Schedule, "",
        "The waits between tries, in place of `max_attempts`, `backoff` and `retry_delay`. Every failed try takes the \
         next. The breaker is then off unless it is stated."),
    key!("max_attempts", retry.max_attempts, Count(1..=ATTEMPTS_MAX), "6",
        "Attempts in all, the first included."),
    key!("backoff", retry.backoff, BACKOFF, "exponential-random",
        "How the wait grows with the attempts spent."),
    key!("retry_delay", retry.retry_delay, Span(Duration::ZERO..=YEAR), "1s",
        "The base of the backoff."),
    key!("max_retry_delay", retry.max_retry_delay, Span(Duration::ZERO..=YEAR), "10m",
        "The cap on any one wait, `Retry-After` included, other than those of `retry_schedule`."),
    key!("dead_letter", retry.dead_letter, DEAD_LETTER, "dlq",
        "After the last attempt: keep the event with its error, drop it, or start its attempts again."),
    key!("dead_letter_topic", retry.dead_letter_topic, Optional(NAME), "",
        "A topic that also gets each event whose attempts ran out. It may not lead back to the subscription."),
    key!("breaker_threshold", breaker_threshold, Count(0..=1_000_000u32), "10",
        "Consecutive failures that open the breaker; 0 for never."),
    key!("breaker_reset", breaker_reset, Span(MOMENT..=YEAR), "60s",
        "How long an open breaker waits before one probe. Unless it is stated, the wait starts at 1s and doubles up \
         to 60s."),
    key!("disable_after", disable_after, Limit(AGE), "",
        "After failing for this long with no success, nothing is sent and the backlog is kept, until a `resume`."),
    key!("disable_on", disable_on, Statuses, "",
        "An answer with one of these statuses disables it at once."),
    key!("max_backlog", max_backlog, EVENTS, "",
        "This subscription's own bound, in events."),
    key!("max_backlog_bytes", max_backlog_bytes, BYTES, "",
        "This subscription's own bound, in bytes of bodies."),
    key!("overflow", overflow, OVERFLOW, "block",
        "At the bound: block the topic's publishers, or drop events for this subscription alone."),
    key!("max_backlog_age", max_backlog_age, Limit(AGE), "",
        "This subscription's own deadline."),
    key!("absent_after", absent_after, AGE, "1m",
        "The consumer is absent after this long without a pull, or with its breaker open."),
    key!("resume", resume, RESUME, "strict",
        "With `latest`, a consumer that returns from absence skips what piled up."),
    key!("expire_after", expire_after, Limit(AGE), "",
        "After this long without its consumer the backlog is let go, and pulls get 410 until a `resume`."),
    key!("stall_after", stall_after, AGE, "10m",
        "Work due and nothing finished for this long is a finding."),
    key!("history", history, EVENTS, "",
        "Finished events to keep. A topic without `max_events` takes the largest `history` of its subscriptions, \
         if each has one."),
    key!("record_attempts", record_attempts, RECORD_ATTEMPTS, "failures",
        "Which tries the history keeps. `failures` is every failed try, and the try that ends them."),
    key!("log_deliveries", log_deliveries, Flag, "false",
        "Logs every delivery and its outcome, with the event's id and key."),
    key!("labels", labels, Labels, "",
        "Text to find it by, with `label=NAME:VALUE` in a list."),
    key!("monitored", monitored, Flag, "true",
        "`false` for an endpoint that is someone else's to mend. Its findings are raised and published, but fail no \
         `doctor` and match no shipped alert, and its metrics are summed with those of the others like it."),
];
