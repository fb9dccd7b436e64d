//! What a job tells its user.

pub mod logging;
