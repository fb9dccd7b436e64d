//! What a job tells people and programs while it runs. `docs/monitoring.md` is the manual.

mod console;
mod escape;
mod folder;
mod history;
mod http;
mod live;
pub mod logging;
pub mod output;
mod page;
mod progress;
pub mod prometheus;
mod record;
mod table;
mod token;

pub use console::{Console, Monitoring};
pub use escape::{EscapeLines, escape};
pub use folder::FolderStatus;
pub use http::{is_rebound, response};
pub use record::is_of_curves;
pub use table::table;
