//! The messages between processes, as plain types.

mod ledger;
mod packet;
mod saved;

pub use ledger::Ledger;
pub use packet::{Blob, Packet};
pub use saved::{Name, Part};
