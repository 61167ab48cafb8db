//! Who may take one more connection.

/// What a subscription's pushes have shown of its target.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TargetHealth {
    Answers,
    #[default]
    Unknown,
    Hangs,
}

impl TargetHealth {
    pub(super) const ALL: [Self; 3] = [Self::Answers, Self::Unknown, Self::Hangs];
}

/// Connections in use, by the health of their targets.
pub type Usage = [usize; 3];

/// Whether a subscription that uses `own` connections may take another.
///
/// A share is measured against what is still free, so each subscription leaves some for the next: alone, one that
/// answers gets three quarters and any other half. A quarter is only for those that answer, and those known to hang
/// have a quarter between them.
pub fn may_take(limit: usize, usage: Usage, health: TargetHealth, own: usize) -> bool {
    let [answering, unknown, hanging] = usage;
    let (free, quarter) = (limit.saturating_sub(answering + unknown + hanging), limit / 4);
    let leaves_room = own < free && unknown + hanging < limit - quarter;
    match health {
        TargetHealth::Answers => own < free * 3,
        TargetHealth::Unknown => leaves_room,
        TargetHealth::Hangs => leaves_room && hanging < quarter.max(1),
    }
}

/// A quarter of the limit on open files. Callers have half, and the store and brokers the rest.
pub fn connection_limit(stated: Option<u32>, open_files: u64) -> usize {
    let most = stated.map_or(open_files / 4, |stated| u64::from(stated).min(open_files / 2));
    most.clamp(1, super::LIMIT_MAX.into()) as usize
}
