//! What keeps the promises: every row once, the same bits on any cluster, and no wait without a
//! bound. It knows variables, steps and row counts, and no model or file format.

pub mod checkpoint;
pub mod control;
pub mod follow;
pub mod plan;
pub mod protocol;
pub mod ps;
pub mod rpc;
pub mod variables;
