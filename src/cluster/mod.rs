//! From `TF_CONFIG`, flags and schedulers to one identity.

mod identity;

pub use identity::{Identity, Role};
