//! The last stage: from a row's values and the survey's statistics to the numbers and ids of a
//! batch. Start with `encoder`.

mod description;
mod encoder;
mod pieces;
mod row;
mod transform;

pub use description::{Encoding, FeatureEncoding, ScaledColumn, feature_encodings};
pub use encoder::Encoder;
pub use pieces::{Pieces, Ramp};
pub use transform::twin_of;
