//! What a job tells people and programs while it runs. `docs/monitoring.md` is the manual.

mod board;
mod console;
mod history;
mod http;
pub mod logging;
mod page;
pub mod progress;
mod prometheus;
mod record;
mod table;

pub use console::{Console, Monitoring};
pub use table::table;
