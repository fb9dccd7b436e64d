//! Many checkpoints share the parts of a delta, so any one part of a group can be rebuilt from the
//! others and the group's parity file, which is the XOR of them all.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use tracing::warn;

use super::{CHECKPOINTS, Damaged, ModelDir, Part, checkpoint_of, file_in, part};
use crate::storage::Entry;

const MAX_GROUP_PARTS: usize = 16;
const TENSOR: &str = "parity";
/// The key in the file's metadata that lists the group.
const MEMBERS: &str = "parts";

/// Groups the parts of each delta. A parity file is as long as its longest part, so they go by size.
pub(super) fn assign(parts: &mut [Part]) {
    let mut shared = Vec::from_iter(parts.iter_mut().filter(|part| part.delta.is_some()));
    shared.sort_by_key(|part| (part.delta, Reverse(part.size)));
    let deltas = shared.chunk_by_mut(|a, b| a.delta == b.delta);
    let groups = deltas.flat_map(|parts| parts.chunks_mut(MAX_GROUP_PARTS));
    for (number, group) in (0..).zip(groups) {
        group.iter_mut().for_each(|part| part.parity = Some(number));
    }
}

/// The parity file that covers the part.
pub(super) fn file_of(part: &Part) -> Option<String> {
    let (owner, file) = checkpoint_of(&part.file)?;
    let parity = format!("parity-{:04}{}", part.parity?, part::EXTENSION);
    (file.ends_with(part::EXTENSION)).then(|| file_in(owner, &parity))
}

/// By their parity files.
fn groups<'a>(parts: &[&'a Part]) -> BTreeMap<String, Vec<&'a Part>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for &part in parts {
        if let Some(file) = file_of(part) {
            groups.entry(file).or_default().push(part);
        }
    }
    groups
}

fn xor_into(sum: &mut Vec<u8>, bytes: &[u8]) {
    sum.resize(sum.len().max(bytes.len()), 0);
    for (sum, byte) in sum.iter_mut().zip(bytes) {
        *sum ^= byte;
    }
}

impl ModelDir {
    /// Reads each part back and checks it, and writes the parity files.
    pub(super) fn check_new_parts(&self, parts: &[&Part]) -> Result<()> {
        for part in parts.iter().filter(|part| part.parity.is_none()) {
            self.read_as_stored(part)?;
        }
        for (file, group) in groups(parts) {
            self.write_once(&file, &self.parity_of(&group)?)?;
        }
        Ok(())
    }

    /// Rebuilds the files that a listing shows to be missing or cut short.
    pub(super) fn check_inherited_parts(&self, parts: &[&Part]) -> Result<()> {
        if parts.is_empty() {
            return Ok(());
        }
        let files = self.list(CHECKPOINTS)?;
        for (file, group) in groups(parts) {
            for part in &group {
                if size_in(&files, &part.file) != Some(part.size) {
                    let (bytes, _) = self.read_or_rebuild(part)?;
                    self.replace(&part.file, &bytes)?;
                }
            }
            if size_in(&files, &file) <= group.iter().map(|part| part.size).max() {
                warn!(
                    "{} is missing or cut short, and is written again",
                    self.path(&file)
                );
                self.replace(&file, &self.parity_of(&group)?)?;
            }
        }
        Ok(())
    }

    fn parity_of(&self, group: &[&Part]) -> Result<Vec<u8>> {
        let mut sum = Vec::new();
        for part in group {
            xor_into(&mut sum, &self.read_as_stored(part)?);
        }
        let members = HashMap::from([(MEMBERS.to_owned(), serde_json::to_string(group)?)]);
        let tensor = TensorView::new(Dtype::U8, vec![sum.len()], &sum)?;
        Ok(safetensors::serialize([(TENSOR, tensor)], Some(members))?)
    }

    /// Like [`Self::read_part`], but puts a rebuilt part back, so that its group can lose another.
    pub fn read_and_repair(&self, part: &Part) -> Result<Bytes> {
        let (bytes, is_rebuilt) = self.read_or_rebuild(part)?;
        if is_rebuilt && let Err(error) = self.replace(&part.file, &bytes) {
            warn!("{error:#}");
        }
        Ok(bytes)
    }

    /// Also says whether it had to be rebuilt.
    pub(super) fn read_or_rebuild(&self, part: &Part) -> Result<(Bytes, bool)> {
        match (self.read_as_stored(part), file_of(part)) {
            (Err(damage), Some(file)) if damage.is::<Damaged>() => {
                match self.rebuild(part, &file) {
                    Ok(bytes) => {
                        warn!(
                            "{damage}; its contents were rebuilt from {}",
                            self.path(&file)
                        );
                        Ok((bytes, true))
                    }
                    Err(error) if error.is::<Damaged>() => {
                        Err(error.context(format!("{damage}, and it cannot be rebuilt")))
                    }
                    Err(error) => Err(error),
                }
            }
            (read, _) => read.map(|bytes| (bytes, false)),
        }
    }

    fn rebuild(&self, part: &Part, file: &str) -> Result<Bytes> {
        let damaged = |reason: String| Damaged::new(&self.path(file), reason);
        let bytes = self.read(file)?;
        let (group, mut sum) = decode(&bytes.ok_or_else(|| damaged("it is missing".into()))?)
            .map_err(|error| damaged(error.to_string()))?;
        for other in group.iter().filter(|other| other.file != part.file) {
            xor_into(&mut sum, &self.read_as_stored(other)?);
        }
        sum.truncate(part.size as usize);
        part::verify(part, &sum).map_err(|_| damaged("it does not give that part".into()))?;
        Ok(sum.into())
    }
}

fn decode(bytes: &[u8]) -> Result<(Vec<Part>, Vec<u8>)> {
    let (_, header) = SafeTensors::read_metadata(bytes)?;
    let members = header
        .metadata()
        .as_ref()
        .and_then(|keys| keys.get(MEMBERS));
    let group: Vec<Part> = serde_json::from_str(members.context("it lists no parts")?)?;
    let is_part = |it: &Part| checkpoint_of(&it.file).is_some();
    ensure!(group.iter().all(is_part), "it lists a file that is no part");
    let sum = SafeTensors::deserialize(bytes)?
        .tensor(TENSOR)?
        .data()
        .to_vec();
    Ok((group, sum))
}

/// `files` are sorted by name.
pub(super) fn size_in(files: &[Entry], name: &str) -> Option<u64> {
    let at = files.binary_search_by_key(&name, |file| &file.name).ok()?;
    Some(files[at].size)
}
