//! CEL filters over `data`, `key`, `topic` and `attributes`.

use crate::event::Event;

/// A compiled filter; cheap to clone.
#[derive(Clone, Debug, PartialEq)]
pub struct Filter {
    source: String,
}

impl Filter {
    /// The error gives the cause and its position in `source`.
    pub fn compile(_source: &str) -> Result<Self, String> {
        todo!()
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// An error is why the filter could not judge this event.
    pub fn accepts(&self, _topic: &str, _event: &Event) -> Result<bool, String> {
        todo!()
    }
}
