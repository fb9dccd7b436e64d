//! From the bytes of a photo or a scan to a model's input: decoded, cached, resized and augmented.
//! A shape is `[height, width, channels]` or `[depth, height, width, channels]`. Start with `cache`.

mod cache;
mod decode;
mod depth;
mod limits;
mod options;
mod orientation;
mod photo;
mod pixels;
mod raster;
mod resize;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;
mod tiff;
mod transform;
mod volume;

pub use cache::{ImageCache, ImageChecks, NO_HASH};
pub use decode::{IMAGE_FORMATS, is_array, shape_of};
pub use depth::{Depth, Depths};
pub use limits::{DEFAULT_MAX_PIXELS, read_image_file};
pub use options::DecodeOptions;
pub use pixels::Image;
pub use transform::ImageTransform;
