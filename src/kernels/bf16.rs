//! Products of factors that are rounded to bfloat16, with sums in f32.
//!
//! The instruction multiplies two terms at once, from the halves of a 32-bit word. So both sides are
//! turned into such words, and the f32 tiles then run on half as many terms.

use std::ops::Range;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::blocks::{block, by_blocks, map_block};
use super::buffer::AlignedVec;
use super::processor;
use super::tile::Kernel;
use super::view::{Axis, View};

/// With fewer rows, columns or terms, rounding the factors costs about what the product saves.
const MIN_SIDE: usize = 24;
const HIGH_HALF: u32 = 0xffff_0000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Precision {
    #[default]
    F32,
    Bf16,
}

impl Precision {
    /// `F32` unless this processor is faster in bfloat16.
    pub fn if_faster(self) -> Self {
        match processor::is_faster_in_bf16() {
            true => self,
            false => Self::F32,
        }
    }

    pub(super) fn for_sides(self, sides: [usize; 3]) -> Self {
        match sides.iter().all(|&side| side >= MIN_SIDE) {
            true => self,
            false => Self::F32,
        }
    }
}

/// To the nearest, and ties to even, in the high half. It has no branch, so that loops widen.
#[inline(always)]
fn rounded(value: f32) -> u32 {
    let bits = value.to_bits();
    let nearest = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
    (if value.is_nan() { u32::MAX } else { nearest }) & HIGH_HALF
}

/// Not a number to compute with: its type only lets it pass through views and tiles.
#[inline(always)]
fn pair(first: f32, second: f32) -> f32 {
    f32::from_bits(rounded(first) | rounded(second) >> 16)
}

/// Room for a part of one side of a product.
#[derive(Default)]
pub(super) struct Pairs {
    words: AlignedVec,
    lines: [AlignedVec; 2],
    rows: Vec<isize>,
    terms: Vec<isize>,
}

impl Pairs {
    /// These rows of `view`, with a word for every two terms. A zero makes their number even.
    #[inline(always)]
    pub fn of(&mut self, view: &View, rows: Range<usize>, terms: Range<usize>) -> View<'_> {
        let (count, pairs) = (rows.len(), terms.len().div_ceil(2));
        view.rows.offsets(rows, &mut self.rows);
        view.columns.offsets(terms, &mut self.terms);
        let (words, [first, second]) = (self.words.fit(count * pairs), &mut self.lines);
        // The words lie as the values do, so that both are gone through along their lines.
        if view.columns.stride() == 1 {
            let runs = Runs::of(&self.terms);
            for (out, &row) in words.chunks_exact_mut(pairs).zip(&self.rows) {
                let line = runs.line(view, row, first);
                let (twos, last) = line.as_chunks::<2>();
                by_blocks!(twos.len(), |at, N| {
                    let twos: &[_; N] = twos[at..].first_chunk().expect("it has a whole block");
                    map_block::<N>(out, at, |lane, _| pair(twos[lane][0], twos[lane][1]));
                });
                if let [last] = *last {
                    out[pairs - 1] = pair(last, 0.0);
                }
            }
            return View::new(words, 0, Axis::plain(count, pairs), Axis::plain(pairs, 1));
        }
        let runs = Runs::of(&self.rows);
        for (out, two) in words.chunks_exact_mut(count).zip(self.terms.chunks(2)) {
            let first = runs.line(view, two[0], first);
            let second: &[f32] = match two.get(1) {
                Some(&term) => runs.line(view, term, &mut *second),
                None => {
                    second.fit(count).fill(0.0);
                    &second[..]
                }
            };
            by_blocks!(count, |at, N| {
                let (first, second) = (block::<N>(first, at), block::<N>(second, at));
                map_block::<N>(out, at, |lane, _| pair(first[lane], second[lane]));
            });
        }
        View::new(words, 0, Axis::plain(count, 1), Axis::plain(pairs, count))
    }
}

/// Offsets, cut where one does not follow the other.
struct Runs<'a> {
    runs: Vec<&'a [isize]>,
    len: usize,
}

impl<'a> Runs<'a> {
    fn of(offsets: &'a [isize]) -> Self {
        Self {
            runs: offsets.chunk_by(|one, next| one + 1 == *next).collect(),
            len: offsets.len(),
        }
    }

    /// The values at these offsets from `start`, copied to `scratch` unless they lie in one run.
    #[inline(always)]
    fn line<'b>(&self, view: &View<'b>, start: isize, scratch: &'b mut AlignedVec) -> &'b [f32] {
        let values = |run: &[isize]| {
            &view.values[(view.origin as isize + start + run[0]) as usize..][..run.len()]
        };
        if let [run] = self.runs[..] {
            return values(run);
        }
        let (line, mut end) = (scratch.fit(self.len), 0);
        for run in &self.runs {
            line[end..][..run.len()].copy_from_slice(values(run));
            end += run.len();
        }
        line
    }
}

pub(super) fn compute(kernel: Kernel) {
    #[cfg(target_arch = "x86_64")]
    if processor::has_bf16()
        && let Some(simd) = pulp::x86::V4::try_new()
    {
        // SAFETY: the processor has just been found to have these features.
        return unsafe { with_instruction(simd, kernel) };
    }
    kernel.run(pulp::Scalar::new(), plain_mul_add);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f,avx512bw,avx512cd,avx512dq,avx512vl,avx512bf16")]
fn with_instruction(simd: pulp::x86::V4, kernel: Kernel) {
    use std::arch::x86_64::{__m512bh, _mm512_dpbf16_ps};
    kernel.run(simd, |a, b, sums| {
        // SAFETY: both are 512 bits, of which any pattern is valid.
        let [a, b] = unsafe { std::mem::transmute::<[pulp::f32x16; 2], [__m512bh; 2]>([a, b]) };
        pulp::cast(_mm512_dpbf16_ps(pulp::cast(sums), a, b))
    });
}

/// One lane of the instruction, but for denormals, which that takes as zero. It lets any processor
/// test the rest of this file.
fn plain_mul_add(a: f32, b: f32, sum: f32) -> f32 {
    let halves = |word: f32| [word.to_bits() & HIGH_HALF, word.to_bits() << 16].map(f32::from_bits);
    let (a, b) = (halves(a), halves(b));
    // A product of two bfloat16 is exact in f32.
    sum + a[0] * b[0] + a[1] * b[1]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_is_that_of_the_half_crate() {
        for high in 0..=u32::from(u16::MAX) {
            for low in [0, 1, 0x7fff, 0x8000, 0x8001, 0xffff] {
                let value = f32::from_bits(high << 16 | low);
                let (ours, theirs) = (f32::from_bits(rounded(value)), half::bf16::from_f32(value));
                match value.is_nan() {
                    true => assert!(ours.is_nan()),
                    false => assert_eq!(ours.to_bits(), theirs.to_f32().to_bits()),
                }
            }
        }
    }
}
