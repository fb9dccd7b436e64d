//! The scale that a file's values lie on, and which scales one model can take together.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};

/// The level of 16 bits that stands for level 1 of 8.
pub(super) const LEVEL: u16 = 257;
/// Values that stay below this leave the upper two bits unused.
const DIM: u16 = 1 << 14;
/// Values that span less keep at most 16 levels in 8 bits.
const FLAT: u16 = 1 << 12;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Depth {
    Eight,
    /// From black to white, so that a copy in 8 bits looks the same.
    Sixteen,
    /// A sensor's counts in 16 bits. A copy in 8 bits is stretched, or has lost the picture.
    Narrow,
    /// Plain numbers that lie within 0 to 1, as a photo's do.
    Fractions,
    Numbers,
}

impl Depth {
    /// `pixels` have `channels` values each, of which the first `colours` count.
    pub(super) fn of_16_bits(pixels: &[u16], channels: usize, colours: usize) -> Self {
        let values = |colour| pixels.iter().skip(colour).step_by(channels).copied();
        let range = |colour| {
            values(colour).fold((u16::MAX, 0), |(low, high), value| {
                (low.min(value), high.max(value))
            })
        };
        let ranges = Vec::from_iter((0..colours).map(range));
        let is_narrow = ranges.iter().all(|&(_, high)| high < DIM)
            || ranges.iter().all(|&(low, high)| high - low < FLAT);
        if is_narrow && (0..colours).flat_map(values).any(|v| v % LEVEL != 0) {
            Self::Narrow
        } else {
            Self::Sixteen
        }
    }

    pub(super) fn of_numbers(values: &[f32]) -> Self {
        if values.iter().all(|value| (0.0..=1.0).contains(value)) {
            Self::Fractions
        } else {
            Self::Numbers
        }
    }

    pub fn is_photo(self) -> bool {
        self < Self::Fractions
    }

    fn clashes_with(self, other: Self) -> bool {
        match (self.min(other), self.max(other)) {
            (first, Self::Numbers) => first.is_photo(),
            pair => pair == (Self::Eight, Self::Narrow),
        }
    }
}

impl fmt::Display for Depth {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(match self {
            Self::Eight => "a depth of 8 bits",
            Self::Sixteen => "a depth of 16 bits",
            Self::Narrow => "a narrow range of values at a depth of 16 bits",
            Self::Fractions => "plain numbers within 0 to 1",
            Self::Numbers => "plain numbers beyond 0 to 1",
        })
    }
}

/// The depths among some files, each with the name of the first file that has it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Depths(BTreeMap<Depth, String>);

impl Depths {
    pub fn add(&mut self, depth: Depth, name: impl FnOnce() -> String) {
        self.0.entry(depth).or_insert_with(name);
    }

    pub fn iter(&self) -> impl Iterator<Item = (Depth, &str)> {
        self.0.iter().map(|(&depth, name)| (depth, &**name))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn has_16_bits(&self) -> bool {
        self.0.contains_key(&Depth::Sixteen) || self.0.contains_key(&Depth::Narrow)
    }

    fn clash(&self, depth: Depth) -> Option<(Depth, &str)> {
        self.iter().find(|(other, _)| depth.clashes_with(*other))
    }

    pub fn check_one_scale(&self) -> Result<()> {
        for (depth, name) in self.iter() {
            if let Some((other, other_name)) = self.clash(depth) {
                bail!(
                    "{name} has {depth}, but {other_name} has {other}, so their values are not on one scale; save all images the same way"
                );
            }
        }
        Ok(())
    }

    /// Whether a model that was trained on these can take a file of this depth.
    pub(super) fn check_fits(&self, depth: Depth) -> Result<()> {
        // Scans may mix the two, since a blank one lies within 0 to 1.
        let is_beyond = |&(own, _): &(Depth, _)| (own, depth) == (Depth::Fractions, Depth::Numbers);
        match self.clash(depth).or_else(|| self.iter().find(is_beyond)) {
            Some((trained, _)) if !self.0.contains_key(&depth) => bail!(
                "it has {depth}, but the model's images had {trained}, which is another scale; save it as they were saved"
            ),
            _ => Ok(()),
        }
    }
}
