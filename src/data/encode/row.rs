//! The bytes of an encoded row, and a column gathered from many rows.
//!
//! An encoded row starts with a part of fixed size: each feature in turn (4 bytes a number, 1 a
//! pixel, 8 an id), then the labels, and the weight and the group if the job has them. For a list,
//! or an image file's hash and path, that part says where in the row's tail they lie.

use std::ops::Range;

use crate::data::batch::Input;
use crate::data::format::NO_ID;
use crate::data::survey::{ID_BYTES, NUMBER_BYTES};

#[inline]
pub fn word_at(row: &[u8], at: usize) -> u64 {
    bytemuck::pod_read_unaligned(&row[at..at + ID_BYTES])
}

#[inline]
pub fn id_at(row: &[u8], at: usize) -> Option<u64> {
    Some(word_at(row, at)).filter(|&id| id != NO_ID)
}

/// The piece of the tail that the fixed part points to at `at`.
pub fn tail_at(row: &[u8], at: usize) -> Range<usize> {
    let word = word_at(row, at);
    (word >> 32) as usize..word as u32 as usize
}

#[inline]
pub fn put<const N: usize>(row: &mut [u8], at: &mut usize, bytes: [u8; N]) {
    row[*at..*at + N].copy_from_slice(&bytes);
    *at += N;
}

/// Has no branch on whether an id is missing, which a processor could not foresee.
pub fn single_ids(rows: &[&[u8]], at: usize) -> Input {
    let (mut ids, mut offsets, mut count) = (vec![0; rows.len()], vec![0; rows.len() + 1], 0);
    for (row, end) in rows.iter().zip(&mut offsets[1..]) {
        let id = word_at(row, at);
        ids[count] = id;
        count += usize::from(id != NO_ID);
        *end = count as u32;
    }
    ids.truncate(count);
    Input::Categorical {
        offsets,
        ids,
        weights: Vec::new(),
    }
}

pub fn listed_ids(rows: &[&[u8]], at: usize, is_weighted: bool) -> Input {
    let (mut ids, mut weights) = (Vec::with_capacity(rows.len()), Vec::new());
    let mut offsets = Vec::with_capacity(rows.len() + 1);
    offsets.push(0);
    for row in rows {
        for item in
            row[tail_at(row, at)].chunks_exact(ID_BYTES + NUMBER_BYTES * usize::from(is_weighted))
        {
            ids.push(word_at(item, 0));
            weights.extend(
                item[ID_BYTES..]
                    .first_chunk()
                    .map(|word| f32::from_ne_bytes(*word)),
            );
        }
        offsets.push(ids.len() as u32);
    }
    Input::Categorical {
        offsets,
        ids,
        weights,
    }
}

pub fn numbers(rows: &[&[u8]], bytes: Range<usize>) -> Vec<f32> {
    let mut numbers = Vec::with_capacity(rows.len() * bytes.len() / NUMBER_BYTES);
    for row in rows {
        let (words, _) = row[bytes.clone()].as_chunks();
        numbers.extend(words.iter().map(|word| f32::from_ne_bytes(*word)));
    }
    numbers
}
