//! Other products' files, routes and metrics, translated at the edge. The engine knows nothing of them.

pub mod bunny;
pub mod protean;
