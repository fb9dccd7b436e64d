//! The read-only tokens of the pages. Each port has its own, since a page that has lost its leader
//! asks at ports that a stranger may have taken since.

use sha2::{Digest, Sha256};

/// What all of a job's tokens are derived from. It never leaves the process.
#[derive(Clone)]
pub struct PageKey(pub String);

impl PageKey {
    pub fn token(&self, port: u16) -> String {
        hex::encode(&Sha256::digest(format!("{}:{port}", self.0))[..16])
    }
}
