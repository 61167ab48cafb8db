//! How the catalog keeps a subscription's definition. A routed one is kept as its text, since there may be a hundred
//! thousand of them, and is resolved again whenever it is needed.

use std::sync::Arc;
use std::time::Duration;

use super::{DefinedBy, PackedTable, SubscriptionDefinition};
use crate::filter::Filter;
use crate::matching::Match;
use crate::settings::{Config, Detail, LabelHash, Mode, Resume, SubscriptionSettings, label_hash};

/// A definition, with what is asked of every subscription at hand.
#[derive(Debug)]
pub struct KeptDefinition {
    pub name: Arc<str>,
    pub defined_by: DefinedBy,
    /// Push or pull.
    pub mode: Mode,
    pub is_monitored: bool,
    pub has_target_ca: bool,
    /// Its consumer pulls, and a long absence has an effect.
    pub counts_absence: bool,
    pub labels: Box<[LabelHash]>,
    pub matching: Option<Match>,
    pub dead_letter_topic: Option<Box<str>>,
    pub(super) history: Option<u64>,
    pub(super) stall_after: Duration,
    form: Form,
}

#[derive(Debug)]
enum Form {
    Whole(Arc<SubscriptionDefinition>),
    Packed {
        own: PackedTable,
        config: Arc<Config>,
        /// While it is held, resolving the text does not compile it again.
        _filter: Option<Filter>,
    },
}

impl KeptDefinition {
    pub fn whole_of(name: Arc<str>, definition: SubscriptionDefinition) -> Self {
        let definition = Arc::new(definition);
        Self::new(name, &definition, Form::Whole(definition.clone()))
    }

    /// `definition` is what `own` resolves to under `config`.
    pub(super) fn packed(
        name: Arc<str>,
        definition: &SubscriptionDefinition,
        own: PackedTable,
        config: &Arc<Config>,
    ) -> Self {
        Self::new(
            name,
            definition,
            Form::Packed { own, config: config.clone(), _filter: definition.settings().filter.clone() },
        )
    }

    fn new(name: Arc<str>, definition: &SubscriptionDefinition, form: Form) -> Self {
        let settings: &SubscriptionSettings = definition.settings();
        let mode = settings.mode();
        Self {
            name,
            defined_by: definition.defined_by,
            mode,
            is_monitored: settings.monitored,
            has_target_ca: settings.target_ca.is_some(),
            counts_absence: mode == Mode::Pull
                && (settings.expire_after.is_some() || settings.resume == Resume::Latest),
            labels: settings.labels.iter().map(|(name, value)| label_hash(name, value)).collect(),
            matching: settings.matching.clone(),
            dead_letter_topic: settings.retry.dead_letter_topic.as_deref().map(Box::from),
            history: settings.history,
            stall_after: settings.stall_after,
            form,
        }
    }

    pub fn is_orphan(&self) -> bool {
        self.defined_by == DefinedBy::FormerFile
    }

    /// Its `match`, if its topics' routers find its events.
    pub fn route(&self) -> Option<&Match> {
        self.matching.as_ref().filter(|_| matches!(self.form, Form::Packed { .. }))
    }

    pub fn whole(&self) -> Arc<SubscriptionDefinition> {
        self.unpack(Detail::All)
    }

    /// One that is not routed has all its details, whatever is asked for.
    pub fn unpack(&self, detail: Detail) -> Arc<SubscriptionDefinition> {
        match &self.form {
            Form::Whole(definition) => definition.clone(),
            Form::Packed { own, config, .. } => {
                let definition =
                    SubscriptionDefinition::resolve(config, &self.name, own.unpack(), self.defined_by, detail);
                Arc::new(definition.expect("the same keys have resolved under the same configuration"))
            }
        }
    }

    /// `None` if it is routed.
    pub(super) fn unrouted(&self) -> Option<&SubscriptionDefinition> {
        if let Form::Whole(definition) = &self.form { Some(definition) } else { None }
    }

    /// Whether it is routed, and would resolve as it does if its keys were `new_own` under `new_config`.
    pub(super) fn stays_under(&self, new_config: &Config, new_own: &PackedTable) -> bool {
        matches!(&self.form, Form::Packed { own, config, .. } if own == new_own && config.resolves_like(new_config, &self.name))
    }
}
