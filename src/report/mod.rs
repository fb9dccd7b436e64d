//! What a job tells people and programs while it runs.

mod console;
pub mod logging;
pub mod progress;

pub use console::Console;
