//! A 3 × 3 convolution with a stride of 1, by Winograd's F(2 × 2, 3 × 3).
//!
//! A tile of 2 × 2 outputs reads 4 × 4 inputs. After a transform of the inputs and of the kernel, it
//! takes 16 products over the channels in place of 36, and a third transform gives the outputs.

use std::array;
use std::cell::RefCell;
use std::ops::Range;

use super::bf16::Precision;
use super::blocks::{block, map_block};
use super::buffer::AlignedVec;
use super::convolution::Convolution;
use super::matrix::{Epilogue, TERMS_PER_VALUE, scattered_matmul, split};
use super::threads::parallel_for;
use super::vector::{clamp, vectorized};
use super::view::{Axis, View};

const INPUT: [[f32; 4]; 4] = [
    [1.0, 0.0, -1.0, 0.0],
    [0.0, 1.0, 1.0, 0.0],
    [0.0, -1.0, 1.0, 0.0],
    [0.0, 1.0, 0.0, -1.0],
];
const KERNEL: [[f32; 3]; 4] = [
    [1.0, 0.0, 0.0],
    [0.5, 0.5, 0.5],
    [0.5, -0.5, 0.5],
    [0.0, 0.0, 1.0],
];
const OUTPUT: [[f32; 4]; 2] = [[1.0, 1.0, 1.0, 0.0], [0.0, 1.0, -1.0, -1.0]];

/// The values of a transformed tile, for each channel.
const PLACES: usize = 16;
/// The channels that are transformed at once.
const LANES: usize = 8;
/// With fewer channels or tiles, the transforms cost what the products save.
const MIN_CHANNELS: usize = 32;
const MIN_TILES: usize = 128;
/// About as many are transformed and multiplied in one go, so that they stay in the L2 cache.
const PIECE_TILES: usize = 96;
/// A cache line between two tiles, or all would compete for the same few lines of the cache.
const GAP: usize = 16;

type Lanes = [f32; LANES];

thread_local! {
    static KERNELS: RefCell<AlignedVec> = RefCell::default();
    static TILES: RefCell<[AlignedVec; 2]> = RefCell::default();
}

#[inline(always)]
fn times<const IN: usize>(factors: &[f32; IN], values: [Lanes; IN]) -> Lanes {
    // The compiler drops the addition of a negative zero, but not of a positive one.
    let mut sum = [-0.0; LANES];
    for at in 0..IN {
        if factors[at] != 0.0 {
            map_block::<LANES>(&mut sum, 0, |lane, sum| {
                sum + factors[at] * values[at][lane]
            });
        }
    }
    sum
}

/// `matrix × square × matrixᵀ`. Squares are numbered row after row.
#[inline(always)]
fn transform<const IN: usize, const OUT: usize>(
    matrix: &[[f32; IN]; OUT],
    read: impl Fn(usize) -> Lanes,
    mut write: impl FnMut(usize, Lanes),
) {
    let mut half = [[[0.0; LANES]; IN]; OUT];
    for column in 0..IN {
        let mut values = [[0.0; LANES]; IN];
        for (row, value) in values.iter_mut().enumerate() {
            *value = read(row * IN + column);
        }
        for (half, factors) in half.iter_mut().zip(matrix) {
            half[column] = times(factors, values);
        }
    }
    for (row, half) in half.into_iter().enumerate() {
        for (column, factors) in matrix.iter().enumerate() {
            write(row * OUT + column, times(factors, half));
        }
    }
}

/// One side of the convolution: a batch of images.
#[derive(Clone, Copy)]
struct Images {
    height: usize,
    width: usize,
    channels: usize,
}

pub(super) struct Winograd {
    from: Images,
    to: Images,
    padding: [usize; 2],
    /// It runs from the outputs' gradient to the inputs', with the kernel mirrored and transposed.
    is_backward: bool,
}

impl Winograd {
    /// `None` if the direct product is as fast.
    pub fn forward(of: &Convolution, input_len: usize) -> Option<Self> {
        let (window, [_, rows, columns]) = (of.window, of.window.padding);
        let side = |[_, height, width]: [usize; 3], channels| Images {
            height,
            width,
            channels,
        };
        let (from, to) = (
            side(window.input, of.inputs),
            side(window.output(), of.outputs),
        );
        let is_wide = |channels: usize| channels >= MIN_CHANNELS && channels.is_multiple_of(LANES);
        let suits = of.is_training
            && of.precision == Precision::F32
            && (window.size, window.stride) == ([1, 3, 3], [1; 3])
            && window.output()[0] == 1
            && rows.max(columns) <= 2
            && is_wide(of.inputs)
            && is_wide(of.outputs)
            && to.height.min(to.width) >= 4
            && input_len / of.inputs >= 4 * MIN_TILES;
        suits.then_some(Self {
            from,
            to,
            padding: [rows, columns],
            is_backward: false,
        })
    }

    pub fn backward(self) -> Self {
        Self {
            from: self.to,
            to: self.from,
            padding: self.padding.map(|padding| 2 - padding),
            is_backward: true,
        }
    }

    /// The tiles down and across one image.
    fn tiles(&self) -> [usize; 2] {
        [self.to.height, self.to.width].map(|side| side.div_ceil(2))
    }

    pub fn run(&self, mut out: &mut [f32], input: &[f32], kernel: &[f32], epilogue: Epilogue) {
        let (to, [down, across]) = (self.to, self.tiles());
        let work = out.len() * self.from.channels / TERMS_PER_VALUE;
        let lines = out.len() / (to.height * to.width * to.channels) * down;
        let start = |line| (line / down * to.height + line % down * 2) * to.width * to.channels;
        // Each piece packs the kernels anew, so large ones need more tiles to pay for that.
        let count = (lines * across).div_ceil(PIECE_TILES.max(self.from.channels / 2));
        let pieces = split(lines, count, 1).filter_map(|lines| {
            let out = out.split_off_mut(..start(lines.end) - start(lines.start))?;
            Some((lines, out))
        });
        KERNELS.with_borrow_mut(|kernels| {
            self.transform_kernel(kernels.fit(kernel.len() / 9 * PLACES), kernel);
            parallel_for(work, pieces, |(lines, out)| {
                TILES.with_borrow_mut(|[inputs, sums]| {
                    let tiles = lines.len() * across;
                    inputs.fit(tiles * self.from.tile_len());
                    sums.fit(tiles * to.tile_len());
                    vectorized(
                        #[inline(always)]
                        || self.transform_inputs(inputs, input, lines.clone()),
                    );
                    self.multiply(sums, inputs, kernels);
                    vectorized(
                        #[inline(always)]
                        || self.transform_sums(out, sums, lines, epilogue),
                    );
                });
            });
        });
    }

    fn transform_kernel(&self, out: &mut [f32], kernel: &[f32]) {
        let len = kernel.len() / 9;
        vectorized(
            #[inline(always)]
            || {
                let taps: [_; 9] = array::from_fn(|tap| {
                    &kernel[len * if self.is_backward { 8 - tap } else { tap }..][..len]
                });
                for at in (0..len).step_by(LANES) {
                    transform(
                        &KERNEL,
                        #[inline(always)]
                        |tap| block(taps[tap], at),
                        #[inline(always)]
                        |place, values| out[place * len + at..][..LANES].copy_from_slice(&values),
                    );
                }
            },
        );
    }

    /// A line is a row of tiles, and they are counted through the batch.
    #[inline(always)]
    fn transform_inputs(&self, out: &mut [f32], input: &[f32], lines: Range<usize>) {
        let (from, [down, across]) = (self.from, self.tiles());
        let (channels, zeros) = (from.channels, vec![0.0; from.channels]);
        for (line, tiles) in lines.zip(out.chunks_mut(across * from.tile_len())) {
            let (image, top) = (line / down, line % down * 2);
            for (left, tile) in (0..).step_by(2).zip(tiles.chunks_mut(from.tile_len())) {
                let mut places = [&zeros[..]; PLACES];
                for (place, values) in places.iter_mut().enumerate() {
                    let y = (top + place / 4).wrapping_sub(self.padding[0]);
                    let x = (left + place % 4).wrapping_sub(self.padding[1]);
                    if y < from.height && x < from.width {
                        let position = (image * from.height + y) * from.width + x;
                        *values = &input[position * channels..][..channels];
                    }
                }
                for at in (0..channels).step_by(LANES) {
                    transform(
                        &INPUT,
                        #[inline(always)]
                        |place| block(places[place], at),
                        #[inline(always)]
                        |place, values| {
                            tile[place * channels + at..][..LANES].copy_from_slice(&values);
                        },
                    );
                }
            }
        }
    }

    fn multiply(&self, sums: &mut [f32], inputs: &[f32], kernels: &[f32]) {
        let (depth, columns) = (self.from.channels, self.to.channels);
        let tiles =
            |side: Images| Axis::plain(inputs.len() / self.from.tile_len(), side.tile_len());
        let (down, along) = if self.is_backward {
            (1, depth)
        } else {
            (columns, 1)
        };
        for (place, kernel) in kernels.chunks(depth * columns).enumerate() {
            let left = View::new(
                inputs,
                place * depth,
                tiles(self.from),
                Axis::plain(depth, 1),
            );
            let right = View::new(
                kernel,
                0,
                Axis::plain(depth, down),
                Axis::plain(columns, along),
            );
            let out = &mut sums[place * columns..];
            scattered_matmul(out, tiles(self.to), left, right, Precision::F32);
        }
    }

    #[inline(always)]
    fn transform_sums(&self, out: &mut [f32], sums: &[f32], lines: Range<usize>, last: Epilogue) {
        let (to, [down, across], mut first_row) = (self.to, self.tiles(), 0);
        for (line, tiles) in lines.zip(sums.chunks(across * to.tile_len())) {
            let rows = (to.height - line % down * 2).min(2);
            for (left, tile) in (0..).step_by(2).zip(tiles.chunks(to.tile_len())) {
                for at in (0..to.channels).step_by(LANES) {
                    let bias = last.bias.map_or([0.0; LANES], |bias| block(bias, at));
                    transform(
                        &OUTPUT,
                        #[inline(always)]
                        |place| block(tile, place * to.channels + at),
                        #[inline(always)]
                        |place, mut values| {
                            let (y, x) = (place / 2, left + place % 2);
                            map_block::<LANES>(&mut values, 0, |lane, sum| sum + bias[lane]);
                            if let Some(ceiling) = last.ceiling {
                                map_block::<LANES>(&mut values, 0, |_, sum| clamp(sum, ceiling));
                            }
                            if y < rows && x < to.width {
                                let position = (first_row + y) * to.width + x;
                                out[position * to.channels + at..][..LANES]
                                    .copy_from_slice(&values);
                            }
                        },
                    );
                }
            }
            first_row += rows;
        }
    }
}

impl Images {
    fn tile_len(self) -> usize {
        PLACES * self.channels + GAP
    }
}
