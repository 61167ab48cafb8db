//! The raised findings in the embedded store, so that a restart neither raises them twice nor forgets to clear them.
//!
//! Each subscription's have a record of their own, since thousands may have some. The others share one.

use std::collections::{BTreeMap, BTreeSet};

use forebay_backend::{CatalogStore, Record};
use forebay_core::diagnosis::{Finding, SubjectKind};
use futures_util::future::try_join_all;

use crate::error::Result;
use crate::records::Stored;

/// Earlier releases kept every finding here.
const SHARED_RECORD: &str = "raised";

fn subscription_of(finding: &Finding) -> Option<&str> {
    (finding.subject_kind == Some(SubjectKind::Subscription)).then_some(&finding.subject)
}

fn record_name(subscription: Option<&str>) -> String {
    subscription.map_or_else(|| SHARED_RECORD.into(), |name| format!("subscription/{name}"))
}

/// Which records are out of date.
#[derive(Default)]
pub(crate) struct UnsavedFindings {
    subscriptions: BTreeSet<String>,
    has_others: bool,
}

pub(crate) fn load(records: &[Record]) -> Result<(Vec<Finding>, UnsavedFindings)> {
    let (saved, mut unsaved) = (Vec::<Finding>::among(records)?, UnsavedFindings::default());
    for finding in saved.get(SHARED_RECORD).into_iter().flatten().filter(|finding| subscription_of(finding).is_some()) {
        unsaved.note(finding);
        unsaved.has_others = true;
    }
    Ok((saved.into_values().flatten().collect(), unsaved))
}

impl UnsavedFindings {
    /// It has been raised or cleared.
    pub fn note(&mut self, finding: &Finding) {
        match subscription_of(finding) {
            Some(name) => _ = self.subscriptions.insert(name.into()),
            None => self.has_others = true,
        }
    }

    pub fn shares_record_with(&self, finding: &Finding) -> bool {
        subscription_of(finding).map_or(self.has_others, |name| self.subscriptions.contains(name))
    }

    /// `raised` are all for which [`Self::shares_record_with`] holds.
    pub async fn save(&mut self, store: &dyn CatalogStore, raised: Vec<Finding>) -> Result<()> {
        let subjects = self.subscriptions.iter().map(|name| Some(name.as_str())).chain(self.has_others.then_some(None));
        let mut records = BTreeMap::from_iter(subjects.map(|subject| (record_name(subject), Vec::new())));
        raised
            .into_iter()
            .for_each(|finding| records.entry(record_name(subscription_of(&finding))).or_default().push(finding));
        let (cleared, kept): (Vec<_>, Vec<_>) = records.iter().partition(|(_, findings)| findings.is_empty());
        store
            .save_records(kept.into_iter().map(|(name, findings)| findings.to_record(name)).collect::<Result<_>>()?)
            .await?;
        let deleting =
            Vec::from_iter(cleared.into_iter().map(|(name, _)| store.delete_record(Vec::<Finding>::KIND, name)));
        try_join_all(deleting).await?;
        *self = Self::default();
        Ok(())
    }
}
