//! A window that slides over an image or a volume. An image is a volume of depth 1.

use std::array;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sliding {
    pub input: [usize; 3],
    pub size: [usize; 3],
    pub stride: [usize; 3],
    /// On both ends.
    pub padding: [usize; 3],
}

impl Sliding {
    pub fn output(&self) -> [usize; 3] {
        array::from_fn(|at| {
            (self.input[at] + 2 * self.padding[at] - self.size[at]) / self.stride[at] + 1
        })
    }

    /// The places inside the window.
    pub fn taps(&self) -> usize {
        self.size.iter().product()
    }
}

/// Every position of a volume, in the order of memory.
pub(super) fn positions([depth, height, width]: [usize; 3]) -> impl Iterator<Item = [usize; 3]> {
    (0..depth).flat_map(move |z| (0..height).flat_map(move |y| (0..width).map(move |x| [z, y, x])))
}
