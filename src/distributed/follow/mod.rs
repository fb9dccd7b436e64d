//! What a job with `data.follow` knows of its files: those that are there (`listing`), what it has
//! decided about each (`history`), and what follows for the user (`status`). No I/O.

mod history;
mod listing;
mod status;
#[cfg(test)]
mod tests;

pub use history::{Decision, History, Measures, Verdict};
pub use listing::{FileKey, Findings, Folder, Listing, Stamp, Surveyed, listed_file};
