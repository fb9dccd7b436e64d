//! The ids of hashed text, of crosses and of free text, as `data::format` makes them.

use super::builder::{Attribute, Builder, Value};
use super::columns::{NO_ID, without};
use super::proto::DataType;
use super::text::{is_among, tokens};
use crate::data::{CROSS_HALVES, words};

fn murmur(onnx: &Builder, texts: Value, seed: i64) -> Value {
    let attributes = [
        ("seed", Attribute::Int(seed)),
        ("positive", Attribute::Int(1)),
    ];
    onnx.cast(
        onnx.op_with("MurmurHash3", &[texts], attributes),
        DataType::Int64,
    )
}

pub fn text_key(onnx: &Builder, texts: Value) -> Value {
    let [high, low] = [0, 1].map(|seed| murmur(onnx, texts, seed));
    let high = onnx.op_scalar("Mul", onnx.op_scalar("Mod", high, 1i64 << 31), 1i64 << 32);
    onnx.op("Add", &[high, low])
}

pub fn cross_key(onnx: &Builder, parts: &[Value]) -> Value {
    let [high, low] = CROSS_HALVES.map(|(prime, multiplier)| {
        let reduced = |value| onnx.op_scalar("Mod", value, prime as i64);
        parts.iter().fold(onnx.scalar(0i64), |sum, &id| {
            let sum = onnx.op_scalar("Add", onnx.op("Add", &[sum, reduced(id)]), 1i64);
            let mixed = reduced(onnx.op_scalar("Mul", sum, multiplier as i64));
            let squared = reduced(onnx.op("Mul", &[mixed, mixed]));
            reduced(onnx.op("Mul", &[squared, mixed]))
        })
    });
    onnx.op(
        "Add",
        &[onnx.op_scalar("Mul", high, CROSS_HALVES[1].0 as i64), low],
    )
}

/// The different ids of each text's words and pairs of words, among [`NO_ID`]s.
pub fn text_ids(onnx: &Builder, texts: Value) -> Value {
    // One more row, so that no tensor is empty.
    let words = word_ids(onnx, onnx.concat(&[texts, onnx.texts(&["x x".into()])], 0));
    let (first, second) = (
        onnx.slice(words, 1, 0, -1),
        onnx.slice(words, 1, 1, i64::MAX),
    );
    let pairs = cross_key(onnx, &[first, second]);
    let pairs = without(onnx, pairs, onnx.op_scalar("Equal", second, NO_ID));
    let ids = onnx.sorted(onnx.concat(&[words, pairs], 1));
    let (earlier, later) = (onnx.slice(ids, 1, 0, -1), onnx.slice(ids, 1, 1, i64::MAX));
    let new = without(onnx, later, onnx.op("Equal", &[earlier, later]));
    onnx.slice(onnx.concat(&[onnx.slice(ids, 1, 0, 1), new], 1), 0, 0, -1)
}

fn word_ids(onnx: &Builder, texts: Value) -> Value {
    let padded = tokens(onnx, texts, &words::PATTERN);
    let flat = onnx.reshape_rows(padded, &[]);
    let is_padding = is_among(onnx, flat, &[]);
    let is_word = onnx.op("Not", &[is_padding]);
    // The runtime changes the case of ASCII alone, so letters are looked up one by one.
    let letters = tokens(onnx, onnx.op("Compress", &[flat, is_word]), "(?s).");
    let changing = ('\0'..=char::MAX).filter(|&letter| words::folded(letter) != letter);
    let codes = changing.map(|letter| (letter.into(), words::code(letter).into()));
    let codes = onnx.look_up(letters, codes.collect(), -1);
    let is_folded = onnx.op_scalar("Less", codes, 0i64);
    // The empty text, which pads, hashes to 0.
    let codes = onnx.op("Where", &[is_folded, murmur(onnx, letters, 0), codes]);
    let longest = onnx.op_with("Shape", &[letters], [("start", Attribute::Int(1))]);
    let factors = onnx.list(&words::FACTORS.map(u64::cast_signed));
    let factors = onnx.op("Slice", &[factors, onnx.list(&[0i64]), longest]);
    let ids = onnx.op("MatMul", &[codes, factors]);
    let counts = onnx.op_scalar("CumSum", onnx.cast(is_word, DataType::Int64), 0i64);
    let ids = onnx.op("Gather", &[ids, onnx.op_scalar("Sub", counts, 1i64)]);
    onnx.op(
        "Reshape",
        &[without(onnx, ids, is_padding), onnx.op("Shape", &[padded])],
    )
}
