//! Work that a user's input sizes: filters, schemas, searches, large bodies. It runs here, and not on the threads that
//! answer HTTP and drive subscriptions.
//!
//! Work comes in pieces, such as one event. Each piece is tried with the least [`Effort`], and again with the next if
//! that was too little. Trivial pieces so never leave the caller's thread, and since each greater effort has threads of
//! its own, a piece never waits for one that is far larger. Those threads work in short slices, and give each to the
//! [`Subject`] that has lately had least.

mod pool;

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant};

use forebay_core::event::Event;
use forebay_core::filter::Filter;
use forebay_core::json::{Document, ParsedBody, RecentBodies};
use tokio::sync::oneshot;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

/// A slice ends with the first piece that ends after this.
const INLINE_SLICE: Duration = Duration::from_micros(200);
const SLICE: Duration = Duration::from_millis(1);

static PARSED: LazyLock<RecentBodies> = LazyLock::new(RecentBodies::default);

/// Whom work is for. Subjects share the threads equally, however many jobs each has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Subject(u64);

impl Subject {
    /// Such as `("subscription", "billing")` or `("publish", "orders")`.
    pub fn new(kind: &str, name: &str) -> Self {
        Self(xxh3_64_with_seed(name.as_bytes(), xxh3_64(kind.as_bytes())))
    }
}

/// How large one piece of work may be.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Effort {
    /// On the caller's own thread.
    Inline,
    Short,
    Medium,
    /// Whatever it takes.
    Long,
}

impl Effort {
    /// The most bytes that a piece may parse or write.
    pub fn bytes(self) -> usize {
        match self {
            Self::Inline => 32 * 1024,
            Self::Short => 1024 * 1024,
            Self::Medium | Self::Long => usize::MAX,
        }
    }

    /// The most steps of a filter that a piece may take.
    pub fn steps(self) -> u64 {
        match self {
            Self::Inline => 1000,
            Self::Short => 20_000,
            Self::Medium => 200_000,
            Self::Long => u64::MAX,
        }
    }

    /// Parses a body, unless it is too large. Off the caller's thread, everyone who asks for the same body at about the
    /// same time shares the result.
    pub fn parse(self, body: &[u8]) -> Option<ParsedBody> {
        let parse = || if self == Self::Inline { Document::parse(body).into() } else { PARSED.parse(body) };
        (body.len() <= self.bytes()).then(parse)
    }

    fn greater(self) -> Self {
        match self {
            Self::Inline => Self::Short,
            Self::Short => Self::Medium,
            Self::Medium | Self::Long => Self::Long,
        }
    }
}

/// What became of a piece.
pub enum Piece<T> {
    /// It is done, and there are more.
    Next,
    /// It needs a greater effort, and is to be tried again. Never of [`Effort::Long`].
    TooLarge,
    /// The whole job is done.
    Done(T),
}

/// Runs `work`, whose time is in proportion to `bytes`.
pub async fn run<T: Send + 'static>(subject: Subject, bytes: usize, work: impl FnOnce() -> T + Send + 'static) -> T {
    if bytes <= Effort::Inline.bytes() {
        return work();
    }
    once(subject, if bytes <= Effort::Short.bytes() { Effort::Short } else { Effort::Medium }, work).await
}

/// Runs `work`, whose time cannot be told beforehand.
pub async fn run_long<T: Send + 'static>(subject: Subject, work: impl FnOnce() -> T + Send + 'static) -> T {
    once(subject, Effort::Long, work).await
}

/// Calls `piece` until it is done. Dropping the future ends the job with its present slice, and a panic reaches the
/// caller.
pub async fn run_pieces<T: Send + 'static>(
    subject: Subject,
    mut piece: impl FnMut(Effort) -> Piece<T> + Send + 'static,
) -> T {
    match slice(&mut piece, Effort::Inline) {
        Piece::Done(outcome) => outcome,
        Piece::Next | Piece::TooLarge => submit(subject, Effort::Short, piece).await,
    }
}

/// Maps `items` in order, a piece for each. `each` gives `None` if it needs a greater effort.
pub async fn map<I: Send + 'static, T: Send + 'static>(
    subject: Subject,
    items: Vec<I>,
    mut each: impl FnMut(&I, Effort) -> Option<T> + Send + 'static,
) -> Vec<T> {
    let mut results = Vec::with_capacity(items.len());
    let piece = move |effort| {
        if let Some(item) = items.get(results.len()) {
            let Some(result) = each(item, effort) else { return Piece::TooLarge };
            results.push(result);
        }
        if results.len() < items.len() { Piece::Next } else { Piece::Done(std::mem::take(&mut results)) }
    };
    run_pieces(subject, piece).await
}

/// The items whose events the filter accepts. One on which it fails is not among them.
pub(crate) async fn accepted<T>(
    subject: Subject,
    topic: &str,
    filter: Option<&Filter>,
    items: Vec<T>,
    event_of: impl Fn(&T) -> Arc<Event>,
) -> Vec<T> {
    let Some(filter) = filter.cloned() else { return items };
    let (topic, events) = (topic.to_owned(), items.iter().map(event_of).collect());
    let each = move |event: &Arc<Event>, effort: Effort| {
        let data = if filter.reads_data() { Some(effort.parse(&event.body)?) } else { None };
        filter.accepts_within(&topic, event, data.as_deref(), effort.steps())
    };
    let verdicts = map(subject, events, each).await;
    items.into_iter().zip(verdicts).filter(|(_, verdict)| *verdict == Ok(true)).map(|(item, _)| item).collect()
}

async fn once<T: Send + 'static>(subject: Subject, effort: Effort, work: impl FnOnce() -> T + Send + 'static) -> T {
    let mut work = Some(work);
    submit(subject, effort, move |_| Piece::Done(work.take().expect("a job ends once it is done")())).await
}

fn slice<T>(piece: &mut impl FnMut(Effort) -> Piece<T>, effort: Effort) -> Piece<T> {
    let until = Instant::now() + if effort == Effort::Inline { INLINE_SLICE } else { SLICE };
    loop {
        match piece(effort) {
            // After a large piece, the next may well be small.
            Piece::Next if effort <= Effort::Short && Instant::now() < until => {}
            outcome => return outcome,
        }
    }
}

async fn submit<T: Send + 'static>(
    subject: Subject,
    effort: Effort,
    mut piece: impl FnMut(Effort) -> Piece<T> + Send + 'static,
) -> T {
    let (reply, outcome) = oneshot::channel();
    let mut reply = Some(reply);
    let job = move |effort: Effort| {
        reply.as_ref().filter(|reply| !reply.is_closed())?;
        let outcome = match catch_unwind(AssertUnwindSafe(|| slice(&mut piece, effort))) {
            Ok(Piece::Next) => return Some(Effort::Short),
            Ok(Piece::TooLarge) => return Some(effort.greater()),
            Ok(Piece::Done(outcome)) => Ok(outcome),
            Err(panic) => Err(panic),
        };
        let _ = reply.take()?.send(outcome);
        None
    };
    pool::submit(subject, effort, Box::new(job));
    outcome.await.expect("a job is dropped only once it has answered").unwrap_or_else(|panic| resume_unwind(panic))
}
