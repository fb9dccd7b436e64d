//! The file that makes a set of parts a checkpoint.

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{Damaged, FORMAT, Name, Part, checksum, refuse_newer_format};
use crate::model::Layout;
use crate::protocol::Ledger;

pub(super) const MANIFEST: &str = "manifest.json";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub name: Name,
    pub layout: Layout,
    pub ledger: Ledger,
    pub hooks: Value,
    /// By shard, and then in the order they were written.
    pub parts: Vec<Part>,
}

impl Manifest {
    pub fn new(name: Name, layout: Layout, ledger: Ledger, hooks: Value, parts: Vec<Part>) -> Self {
        Self {
            format: FORMAT,
            name,
            layout,
            ledger,
            hooks,
            parts,
        }
    }

    /// JSON with one more key, the checksum of the compact form of the others.
    pub(super) fn encode(&self) -> Result<Vec<u8>> {
        let mut document = serde_json::to_value(self)?;
        document["checksum"] = checksum(&serde_json::to_vec(&document)?).into();
        Ok(serde_json::to_vec_pretty(&document)?)
    }

    pub(super) fn decode(file: &str, bytes: &[u8]) -> Result<Self> {
        let damaged = |error: serde_json::Error| Damaged::new(file, error);
        let mut document: Value = serde_json::from_slice(bytes).map_err(damaged)?;
        refuse_newer_format(file, &document)?;
        let stated = document
            .as_object_mut()
            .and_then(|keys| keys.shift_remove("checksum"));
        if stated != Some(checksum(&serde_json::to_vec(&document)?).into()) {
            return Err(Damaged::new(file, "its checksum does not match").into());
        }
        Ok(serde_json::from_value(document).map_err(damaged)?)
    }
}
