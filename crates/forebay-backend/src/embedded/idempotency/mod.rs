//! Idempotency keys. They are stored in the order of their use, as [`claims`], so a commit writes few pages however
//! random they are. An [`Index`] says which rows may hold a key. It may name too many, but never too few, so nothing in
//! it has to be undone when a commit fails or a key expires.

pub mod claims;
mod filter;
mod index;
pub mod segment;

pub use claims::Claims;
pub use index::Index;

/// Of a row of `idempotency_claims`. They rise, and none is used twice while the index may name it.
pub type RowId = i64;
