//! Random changes to each image in training.

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Each amount is drawn evenly between its negative and its positive, for every row of every batch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct AugmentSpec {
    /// The share of each side that is kept: from a random place in training, else from the centre.
    pub crop: f64,
    /// Each of these axes is reversed half of the time.
    pub flip: Vec<Flip>,
    /// In degrees; for a volume, about each of its axes.
    pub rotation: f64,
    /// 0.2 magnifies 0.8 to 1.2 times.
    pub zoom: f64,
    /// As a share of each side.
    pub shift: f64,
    /// How far a row slides sideways for each row of its distance from the centre.
    pub shear: f64,
    /// 0.2 multiplies the values by 0.8 to 1.2.
    pub brightness: f64,
    /// 0.2 multiplies their distance from the mean by 0.8 to 1.2.
    pub contrast: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Flip {
    /// A volume's first axis.
    Depth,
    Vertical,
    Horizontal,
}

impl Default for AugmentSpec {
    fn default() -> Self {
        Self {
            crop: 1.0,
            flip: Vec::new(),
            rotation: 0.0,
            zoom: 0.0,
            shift: 0.0,
            shear: 0.0,
            brightness: 0.0,
            contrast: 0.0,
        }
    }
}

impl AugmentSpec {
    pub fn validate(&self, is_volume: bool) -> Result<()> {
        for (key, value, low, high) in [
            ("crop", self.crop, 0.25, 1.0),
            ("rotation", self.rotation, 0.0, 180.0),
            ("zoom", self.zoom, 0.0, 0.9),
            ("shift", self.shift, 0.0, 1.0),
            ("shear", self.shear, 0.0, 1.0),
            ("brightness", self.brightness, 0.0, 1.0),
            ("contrast", self.contrast, 0.0, 1.0),
        ] {
            ensure!(
                (low..=high).contains(&value),
                "augment.{key} is {value}; use {low} to {high}"
            );
        }
        ensure!(
            is_volume || !self.flip.contains(&Flip::Depth),
            "augment.flip has \"depth\", which only volumes have; use \"horizontal\" or \"vertical\""
        );
        Ok(())
    }
}
