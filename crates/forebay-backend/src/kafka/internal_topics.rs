//! The names of the topics in which Forebay keeps its own records. They are a stored format.

pub(super) const OWNERS_TOPIC: &str = "forebay.owners";
pub(super) const STATE_TOPIC: &str = "forebay.state";
pub(super) const DEAD_LETTERS_PREFIX: &str = "forebay.dead.";
/// librdkafka assigns partitions only to a consumer that names a group. This one is never joined or committed to.
pub(super) const READER_GROUP: &str = "forebay.reader";

pub(super) fn is_internal(topic: &str) -> bool {
    [OWNERS_TOPIC, STATE_TOPIC].contains(&topic) || topic.starts_with(DEAD_LETTERS_PREFIX)
}
