//! Who is calling, and what their token allows.

use std::sync::Arc;

use forebay::{SubscriptionQuery, Timestamp};
use forebay_core::matching::Match;
use forebay_core::names::is_own_topic;
use forebay_core::settings::SubscriptionSettings;
use http::StatusCode;

use super::{Access, Problem};
use crate::config::Scopes;
use crate::config::patterns::NamePatterns;

/// One token's scopes, ready to be asked.
pub struct Grant {
    /// As the audit names its holder.
    pub name: String,
    pub scopes: Scopes,
    publish: NamePatterns,
    consume: NamePatterns,
    manage: NamePatterns,
    subscribe: NamePatterns,
    pub expiry: Option<Expiry>,
}

/// What an expiring token depends on.
pub struct Expiry {
    pub at: Timestamp,
    /// As the file has it now. Whatever the token does, this one must allow too.
    pub maker: Arc<Grant>,
}

/// Which events a subscription takes: its `match` and its topics.
type EventsTaken<'a> = (Option<&'a Match>, &'a [String]);

#[derive(Clone)]
pub enum Caller {
    /// The server has no tokens.
    Anyone,
    Holder(Arc<Grant>),
    WithoutToken,
    WithWrongToken,
    WithExpiredToken(Timestamp),
}

impl Grant {
    pub fn new(name: String, scopes: Scopes, expiry: Option<Expiry>) -> Result<Self, String> {
        Ok(Self {
            name,
            publish: NamePatterns::new(&scopes.publish)?,
            consume: NamePatterns::new(&scopes.consume)?,
            manage: NamePatterns::new(&scopes.manage)?,
            subscribe: NamePatterns::new(&scopes.subscribe)?,
            scopes,
            expiry,
        })
    }

    /// Of itself and its maker, those that are not admins.
    fn limits(&self) -> impl Iterator<Item = &Self> {
        let maker = self.expiry.as_ref().map(|expiry| &*expiry.maker);
        [self].into_iter().chain(maker).filter(|grant| !grant.scopes.admin)
    }

    fn reaches(&self, access: Access, name: &str, taken: Option<EventsTaken>) -> bool {
        let (monitors, consumes) = (self.scopes.monitor, || self.consume.allows(name));
        let manages = || self.manage.allows(name) && taken.is_none_or(|taken| self.may_read(taken));
        match access {
            Access::Public | Access::AnyToken => true,
            Access::Publish => self.publish.allows(name),
            Access::Consume => consumes(),
            Access::Manage => manages(),
            Access::ConsumeOrManage => consumes() || manages(),
            Access::ConsumeOrMonitor => monitors || consumes() || manages(),
            Access::List => monitors || !self.scopes.manage.is_empty(),
            Access::Monitor => monitors,
            Access::Admin => false,
        }
    }

    fn subscribes(&self, topic: &str) -> bool {
        self.subscribe.allows(topic) && !is_own_topic(topic)
    }

    /// Whether `subscribe` and `match` allow every event that such a subscription takes.
    fn may_read(&self, (rule, topics): EventsTaken) -> bool {
        topics.iter().all(|topic| self.subscribes(topic))
            && self.scopes.pin.as_ref().is_none_or(|pin| rule.is_some_and(|rule| rule.is_within(pin)))
    }
}

impl Caller {
    /// As the audit names them.
    pub fn name(&self) -> String {
        self.grant().map_or_else(|| "anonymous".into(), |grant| grant.name.clone())
    }

    pub fn grant(&self) -> Option<&Grant> {
        if let Self::Holder(grant) = self { Some(grant) } else { None }
    }

    fn limits(&self) -> impl Iterator<Item = &Grant> {
        self.grant().into_iter().flat_map(Grant::limits)
    }

    /// Whether every grant that limits them passes.
    fn all(&self, passes: impl Fn(&Grant) -> bool) -> bool {
        matches!(self, Self::Anyone | Self::Holder(_)) && self.limits().all(passes)
    }

    /// `name` is a topic or a subscription. `settings` are that subscription's, unless there is none.
    pub fn may(&self, access: Access, name: &str, settings: Option<&SubscriptionSettings>) -> bool {
        let taken = settings.map(|settings| (settings.matching.as_ref(), &settings.topics[..]));
        access == Access::Public || self.all(|grant| grant.reaches(access, name, taken))
    }

    /// A query for just the subscriptions to which they have this access.
    pub fn query(&self, access: Access) -> SubscriptionQuery {
        let (caller, mut query) = (self.clone(), SubscriptionQuery::default());
        query.only = Some(Arc::new(move |name: &str, rule: Option<&Match>, topics: &[String]| {
            caller.all(|grant| grant.reaches(access, name, Some((rule, topics))))
        }));
        query
    }

    pub fn is_admin(&self) -> bool {
        self.may(Access::Admin, "", None)
    }

    pub fn is_monitor(&self) -> bool {
        self.may(Access::Monitor, "", None)
    }

    /// Whether what they may do with a subscription depends on its settings, and not on its name alone.
    pub fn has_manage(&self) -> bool {
        self.limits().any(|grant| !grant.scopes.manage.is_empty())
    }

    /// Whether their token is of a kind that customers are given.
    pub fn is_customer(&self) -> bool {
        !self.is_monitor() && (self.has_manage() || self.grant().is_some_and(|grant| grant.expiry.is_some()))
    }

    pub fn may_subscribe(&self, topic: &str) -> bool {
        self.all(|grant| grant.subscribes(topic))
    }

    /// The token's own comes first.
    pub fn pins(&self) -> impl Iterator<Item = &Match> {
        self.limits().filter_map(|grant| grant.scopes.pin.as_ref())
    }

    /// As [`Self::may`], with why not.
    pub fn check(&self, access: Access, name: &str, settings: Option<&SubscriptionSettings>) -> Result<(), Problem> {
        let unauthorized = |detail: &str| Err(Problem::new(StatusCode::UNAUTHORIZED, detail));
        match self {
            _ if self.may(access, name, settings) => Ok(()),
            Self::Anyone => Ok(()),
            Self::Holder(grant) => {
                let on = if access.is_by_name() { format!(" for {name}") } else { String::new() };
                let why = match self.may(access, name, None) {
                    true => ", which takes events beyond the token's `subscribe` or `match`",
                    false => "",
                };
                Err(Problem::forbidden(format!("the token {} does not have {}{on}{why}", grant.name, access.scopes())))
            }
            Self::WithoutToken => unauthorized("this server needs a token: send Authorization: Bearer SECRET"),
            Self::WithWrongToken => unauthorized("the token is not one of this server's"),
            Self::WithExpiredToken(at) => unauthorized(&format!("the token expired at {at}")),
        }
    }
}
