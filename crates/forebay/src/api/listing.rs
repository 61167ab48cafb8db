//! Finding subscriptions among many, a page at a time.

use std::collections::BTreeMap;
use std::sync::Arc;

use forebay_backend::clock;
use forebay_core::catalog::SubscriptionEntry;
use forebay_core::matching::Match;
use forebay_core::settings::{Detail, LabelHash, label_hash};

use super::{Forebay, check_limit};
use crate::subscription::Subscription;
use crate::{Result, State, SubscriptionStatus};

/// Other work goes on between so many.
const SEARCHED_AT_ONCE: usize = 1000;
const DESCRIBED_AT_ONCE: usize = 50;
/// Where only the other owners matter, so many of the subscriptions of each are named.
const NAMED_PER_OWNER: usize = 100;

/// Judges a subscription by its name, its `match` and its topics.
type Predicate = Arc<dyn Fn(&str, Option<&Match>, &[String]) -> bool + Send + Sync>;

/// Which subscriptions to list. All that is set must hold.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct SubscriptionQuery {
    /// The most on one page, up to [`LIST_MAX`](crate::LIST_MAX); by default all.
    pub limit: Option<usize>,
    /// An earlier page's `next`.
    pub after: Option<String>,
    pub topic: Option<String>,
    pub state: Option<State>,
    /// Names and values.
    pub labels: Vec<(String, String)>,
    /// A part of the name, in any letter case.
    pub search: Option<String>,
    #[doc(hidden)]
    pub only: Option<Predicate>,
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct SubscriptionPage {
    /// Those that this server owns, by name.
    pub subscriptions: Vec<SubscriptionStatus>,
    /// The others, each with its owner's URL. Their `state` is not known here, so a query by it gives only some.
    pub elsewhere: BTreeMap<String, String>,
    /// The `after` of the next page; `None` on the last.
    pub next: Option<String>,
    /// How many subscriptions there are, whatever the query.
    pub total: usize,
}

/// A query, made ready for many comparisons.
struct Search<'a> {
    query: &'a SubscriptionQuery,
    labels: Vec<LabelHash>,
    part: Option<&'a [u8]>,
}

impl<'a> Search<'a> {
    fn new(query: &'a SubscriptionQuery) -> Self {
        let labels = query.labels.iter().map(|(name, value)| label_hash(name, value)).collect();
        Self {
            query,
            labels,
            part: query.search.as_deref().map(|part| part.trim().as_bytes()).filter(|part| !part.is_empty()),
        }
    }

    /// Whatever its state.
    fn accepts(&self, subscription: &Subscription) -> bool {
        let has = |part: &[u8]| {
            subscription.name.as_bytes().windows(part.len()).any(|window| window.eq_ignore_ascii_case(part))
        };
        self.part.is_none_or(has) && self.accepts_entry(&subscription.entry())
    }

    fn accepts_entry(&self, entry: &SubscriptionEntry) -> bool {
        let (definition, SubscriptionQuery { topic, only, .. }) = (&entry.definition, self.query);
        self.labels.iter().all(|label| definition.labels.contains(label))
            && topic.as_ref().is_none_or(|topic| entry.record.topics.contains(topic))
            && only
                .as_ref()
                .is_none_or(|only| only(&definition.name, definition.matching.as_ref(), &entry.record.topics))
    }
}

/// Some of the subscriptions of each other server, with its URL.
#[derive(Default)]
struct OtherOwners {
    named: BTreeMap<String, String>,
    counts: BTreeMap<String, usize>,
}

impl OtherOwners {
    fn note(&mut self, name: &str, url: String) {
        let count = self.counts.entry(url.clone()).or_default();
        *count += 1;
        self.named.extend((*count <= NAMED_PER_OWNER).then(|| (name.to_owned(), url)));
    }
}

impl Forebay {
    /// A page costs the same however many subscriptions there are, unless few of them fit a `topic`, `state` or `search`.
    pub async fn list_subscriptions(&self, query: &SubscriptionQuery) -> Result<SubscriptionPage> {
        query.limit.map(|limit| check_limit("limit", limit)).transpose()?;
        let (now, mut others) = (clock::steady(), OtherOwners::default());
        let has_state =
            |subscription: &Subscription| match (query.state, query.state.and_then(|_| subscription.owner_elsewhere()))
            {
                (None, _) => true,
                (Some(state), None) => subscription.summary(now).state == state,
                (Some(_), Some(url)) => {
                    others.note(&subscription.name, url);
                    false
                }
            };
        let (found, next) = self.find_subscriptions(query, has_state).await;
        let mut page = SubscriptionPage {
            subscriptions: Vec::new(),
            elsewhere: others.named,
            next,
            total: self.parts.subscriptions.count(),
        };
        for some in found.chunks(DESCRIBED_AT_ONCE) {
            for subscription in some {
                match subscription.owner_elsewhere() {
                    Some(url) => drop(page.elsewhere.insert(subscription.name.to_string(), url)),
                    None => page.subscriptions.push(self.status_of(subscription, Detail::All)),
                }
            }
            tokio::task::yield_now().await;
        }
        Ok(page)
    }

    /// Whoever owns them, and whatever the query's `state`.
    #[doc(hidden)]
    pub async fn subscription_names(&self, query: &SubscriptionQuery) -> Vec<String> {
        self.find_subscriptions(query, |_| true)
            .await
            .0
            .iter()
            .map(|subscription| subscription.name.to_string())
            .collect()
    }

    /// Some subscriptions of each other server that owns any, with its URL.
    #[doc(hidden)]
    pub fn elsewhere(&self) -> BTreeMap<String, String> {
        let mut others = OtherOwners::default();
        let all = if self.config().backends.is_empty() { Vec::new() } else { self.parts.subscriptions.all() };
        all.iter().for_each(|it| it.owner_elsewhere().into_iter().for_each(|url| others.note(&it.name, url)));
        others.named
    }

    /// A page of them, and the `next` that follows it.
    async fn find_subscriptions(
        &self,
        query: &SubscriptionQuery,
        mut is_wanted: impl FnMut(&Subscription) -> bool,
    ) -> (Vec<Arc<Subscription>>, Option<String>) {
        let (search, limit, mut found) = (Search::new(query), query.limit.unwrap_or(usize::MAX), Vec::new());
        let mut after: Arc<str> = query.after.as_deref().unwrap_or_default().into();
        let mut step = limit.saturating_add(1).min(SEARCHED_AT_ONCE);
        loop {
            let candidates = self.parts.subscriptions.after(&after, search.labels.first().copied(), step);
            let Some(last) = candidates.last() else { return (found, None) };
            (after, step) = (last.name.clone(), SEARCHED_AT_ONCE);
            for subscription in candidates.into_iter().filter(|it| search.accepts(it) && is_wanted(it)) {
                if found.len() == limit {
                    let next = found.last().map(|last: &Arc<Subscription>| last.name.to_string());
                    return (found, next);
                }
                found.push(subscription);
            }
            tokio::task::yield_now().await;
        }
    }
}
