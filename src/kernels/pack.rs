//! Copies a part of a product's right side into the order in which the tiles read it.

use super::blocks::block;
use super::view::View;

/// Values are transposed in squares of one AVX vector.
pub(super) const SIDE: usize = 8;

type Square = [[f32; SIDE]; SIDE];

/// Fills `out` with panels of `width` columns, each term after term. Zeros pad the last panel.
#[inline(always)]
pub(super) fn pack(out: &mut [f32], width: usize, view: &View, terms: &[isize], columns: &[isize]) {
    let from = |term: isize, column: isize| {
        &view.values[(view.origin as isize + term + column) as usize..]
    };
    let panel_len = width * terms.len();
    if !columns.len().is_multiple_of(width) {
        let last = out.len() - panel_len;
        out[last..].fill(0.0);
    }
    if view.columns.is_contiguous() {
        // A few terms at a time, so that both the reading and the writing run along their lines.
        for (first, terms) in (0..).step_by(8).zip(terms.chunks(8)) {
            for (panel, columns) in out.chunks_exact_mut(panel_len).zip(columns.chunks(width)) {
                for (out, &term) in panel[first * width..].chunks_exact_mut(width).zip(terms) {
                    let values = from(term, columns[0]);
                    match columns.len() {
                        len if len == width => out.copy_from_slice(&values[..width]),
                        len => out[..len].copy_from_slice(&values[..len]),
                    }
                }
            }
        }
        return;
    }
    let transpose = transposer();
    for (panel, columns) in out.chunks_exact_mut(panel_len).zip(columns.chunks(width)) {
        for (out, terms) in panel.chunks_mut(SIDE * width).zip(terms.chunks(SIDE)) {
            let is_run = terms.len() == SIDE && terms.windows(2).all(|two| two[1] == two[0] + 1);
            let (blocks, rest) = match is_run {
                true => columns.as_chunks::<SIDE>(),
                false => (&[][..], columns),
            };
            for (first, columns) in (0..).step_by(SIDE).zip(blocks) {
                let mut square = [[0.0; SIDE]; SIDE];
                for (row, &column) in square.iter_mut().zip(columns) {
                    *row = block(from(terms[0], column), 0);
                }
                for (at, row) in transpose(square).iter().enumerate() {
                    out[at * width + first..][..SIDE].copy_from_slice(row);
                }
            }
            if !rest.is_empty() {
                for (out, &term) in out.chunks_exact_mut(width).zip(terms) {
                    for (out, &column) in out[blocks.len() * SIDE..].iter_mut().zip(rest) {
                        *out = from(term, column)[0];
                    }
                }
            }
        }
    }
}

/// Asks once whether the CPU has AVX, so that a loop need not.
#[inline(always)]
pub(super) fn transposer() -> impl Fn(Square) -> Square {
    #[cfg(target_arch = "x86_64")]
    let simd = pulp::x86::V3::try_new();
    #[inline(always)]
    move |rows| {
        #[cfg(target_arch = "x86_64")]
        if let Some(simd) = simd {
            return transpose_in_registers(simd, rows);
        }
        std::array::from_fn(|column| rows.map(|row| row[column]))
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transpose_in_registers(pulp::x86::V3 { avx, .. }: pulp::x86::V3, rows: Square) -> Square {
    let rows: [std::arch::x86_64::__m256; SIDE] = bytemuck::cast(rows);
    let (mut pairs, mut fours, mut out) = (rows, rows, rows);
    for at in [0, 2, 4, 6] {
        pairs[at] = avx._mm256_unpacklo_ps(rows[at], rows[at + 1]);
        pairs[at + 1] = avx._mm256_unpackhi_ps(rows[at], rows[at + 1]);
    }
    for (to, at) in [(0, 0), (2, 1), (4, 4), (6, 5)] {
        fours[to] = avx._mm256_shuffle_ps::<0x44>(pairs[at], pairs[at + 2]);
        fours[to + 1] = avx._mm256_shuffle_ps::<0xee>(pairs[at], pairs[at + 2]);
    }
    for at in 0..4 {
        out[at] = avx._mm256_permute2f128_ps::<0x20>(fours[at], fours[at + 4]);
        out[at + 4] = avx._mm256_permute2f128_ps::<0x31>(fours[at], fours[at + 4]);
    }
    bytemuck::cast(out)
}
