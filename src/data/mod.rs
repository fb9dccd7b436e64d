//! From files to batches.

mod batch;
mod schema;

pub use batch::{Batch, Input, Span};
pub use schema::{InputKind, InputSchema, LabelSchema, Schema};
