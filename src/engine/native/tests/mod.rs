mod building;
mod freezing;
mod gradients;
mod outputs;
mod recommenders;
mod torch;
mod training;
mod weighing;

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::*;
use crate::data::{Batch, Input, LabelSchema, Schema};
use crate::engine::testing::*;
use crate::job::Job;
use crate::kernels::Rng;
use crate::model::*;
