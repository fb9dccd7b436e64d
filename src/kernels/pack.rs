//! Copies a part of a product's right side into the order in which the tiles read it.

use super::view::View;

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
    for (panel, columns) in out.chunks_exact_mut(panel_len).zip(columns.chunks(width)) {
        for (first, columns) in (0..).step_by(4).zip(columns.chunks(4)) {
            for (out, terms) in panel.chunks_mut(4 * width).zip(terms.chunks(4)) {
                if let (&[a, b, c, d], &[term, ..]) = (columns, terms)
                    && terms[1..] == [term + 1, term + 2, term + 3]
                {
                    let four = |column| {
                        *from(term, column)
                            .first_chunk()
                            .expect("the view has these terms")
                    };
                    for (at, row) in transpose([four(a), four(b), four(c), four(d)])
                        .iter()
                        .enumerate()
                    {
                        out[at * width + first..][..4].copy_from_slice(row);
                    }
                    continue;
                }
                for (out, &term) in out.chunks_exact_mut(width).zip(terms) {
                    for (out, &column) in out[first..].iter_mut().zip(columns) {
                        *out = from(term, column)[0];
                    }
                }
            }
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[inline(always)]
fn transpose(rows: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    let [mut a, mut b, mut c, mut d] = bytemuck::cast(rows);
    // SAFETY: every x86-64 CPU has SSE.
    unsafe { std::arch::x86_64::_MM_TRANSPOSE4_PS(&mut a, &mut b, &mut c, &mut d) };
    bytemuck::cast([a, b, c, d])
}

#[cfg(not(target_arch = "x86_64"))]
#[inline(always)]
fn transpose(rows: [[f32; 4]; 4]) -> [[f32; 4]; 4] {
    std::array::from_fn(|column| rows.map(|row| row[column]))
}
