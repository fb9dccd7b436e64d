//! The one function that makes a category's key, for vocabularies, hashes, ids, groups and classes.
//!
//! Keys are hashed into trained models, so a change here needs a new value of `data.values`.
//! `export::onnx` repeats the rules for numbers and booleans.

use std::ops::Range;

use chrono::NaiveTime;

use super::date::{ISO_DAY, Moment, read_moment};
use super::datum::{Datum, Note, Span, append, is_text};
use super::single::widen;
use crate::job::DataSpec;

/// From here on, a float skips whole numbers.
pub const MAX_EXACT_FLOAT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
const MAX_EXACT_SINGLE: f32 = (1u32 << f32::MANTISSA_DIGITS) as f32;
/// From here on, a spreadsheet writes only the first six digits of a number, as in `1.23457E+11`.
const MAX_SPREADSHEET_DIGITS: usize = 11;
/// The other spellings of a boolean, each with its key.
pub const BOOLEANS: [(&str, &str); 4] = [
    ("True", "true"),
    ("TRUE", "true"),
    ("False", "false"),
    ("FALSE", "false"),
];

/// A float so large that it stands for several whole numbers.
#[derive(Debug, PartialEq)]
pub struct RoundedId;

/// Where `bytes` has the key, after adding it if need be. 7, 7.0 and "7" have one key, and so have
/// true and "True", and all spellings of an instant. "007" and "1.10" are text, and keep theirs.
pub fn key(
    datum: Datum,
    bytes: &mut Vec<u8>,
    note: &mut dyn FnMut(Note),
) -> Result<Range<usize>, RoundedId> {
    let span = match datum {
        Datum::Single(number) if number.is_finite() && number.abs() >= MAX_EXACT_SINGLE => {
            return Err(RoundedId);
        }
        Datum::Single(number) => float_key(widen(number), bytes)?,
        Datum::Float(number) => float_key(number, bytes)?,
        Datum::Digits(span) => match whole_part(&bytes[span.range()]) {
            Some(whole) => Span(span.0, span.0 + whole.len()),
            None => span,
        },
        Datum::Time(moment) => {
            let key = time_key(moment);
            if moment.has_zone {
                note(Note::Unspelled(key.clone()));
            }
            append(bytes, key)
        }
        Datum::Bytes(span) if !is_bare_text(&bytes[span.range()]) => {
            let text = datum.text(bytes);
            note(Note::Unspelled(text.clone()));
            append(bytes, text)
        }
        Datum::Text(span) | Datum::Bytes(span) => text_key(span, bytes, note)?,
        other => other.spell(bytes),
    };
    Ok(span.range())
}

/// The keys of names in a job or a survey.
pub fn keys_of(data: &DataSpec, names: &[String]) -> Vec<String> {
    match data.reads_as_text() {
        true => names.to_vec(),
        false => names.iter().map(|name| key_of(name)).collect(),
    }
}

fn key_of(name: &str) -> String {
    let mut bytes = name.as_bytes().to_vec();
    match text_key(Span(0, name.len()), &mut bytes, &mut |_| {}) {
        Ok(span) => String::from_utf8_lossy(&bytes[span.range()]).into_owned(),
        Err(RoundedId) => name.to_owned(),
    }
}

/// True for most text, and only where the text is its own key. It looks at a few bytes.
#[inline(always)]
pub fn is_plain(text: &[u8]) -> bool {
    // Without a branch on any one byte, which in a hash could not be foreseen.
    let at = |index: usize| text.get(index).copied().unwrap_or(0);
    let [before, last] = [2, 1].map(|back| at(text.len().wrapping_sub(back)));
    let starts_oddly = (at(0) == b'-') | (at(0) == b'T') | (at(0) == b'F');
    let has_mark = (at(1) == b'.') | (at(2) == b'+') | (at(4) == b'-');
    let ends_in_zeros = (last == b'0') & ((before == b'.') | (before == b'0'));
    !(starts_oddly | has_mark | ends_in_zeros)
}

fn is_bare_text(bytes: &[u8]) -> bool {
    is_text(bytes) && bytes.trim_ascii().len() == bytes.len()
}

fn text_key(
    span: Span,
    bytes: &mut Vec<u8>,
    note: &mut dyn FnMut(Note),
) -> Result<Span, RoundedId> {
    let text = &bytes[span.range()];
    if let Some((_, key)) = BOOLEANS.iter().find(|(own, _)| own.as_bytes() == text) {
        return Ok(append(bytes, key));
    }
    if let Some(number) = whole_float(text)? {
        return float_key(number, bytes);
    }
    if let [_, _, _, _, b'-', _, _, b'-', _, _, b'T' | b' ', ..] = text
        && let Ok(text) = str::from_utf8(text)
        && let Some((moment, "")) = read_moment(text, ISO_DAY)
        && let key = time_key(moment)
        && key != text
    {
        note(Note::Respelled(text.into()));
        return Ok(append(bytes, key));
    }
    Ok(span)
}

fn float_key(number: f64, bytes: &mut Vec<u8>) -> Result<Span, RoundedId> {
    Ok(match number.abs() {
        f64::INFINITY => Datum::Float(number).spell(bytes),
        MAX_EXACT_FLOAT.. => return Err(RoundedId),
        _ if number.fract() == 0.0 => Datum::Int(number as i64).spell(bytes),
        // As Python and C write it, with two digits in the exponent.
        ..1e-4 => {
            let text = format!("{number:e}");
            let (digits, exponent) = text.split_once("e-").expect("it is below 1");
            append(bytes, format!("{digits}e-{exponent:0>2}"))
        }
        _ => Datum::Float(number).spell(bytes),
    })
}

fn time_key(Moment { clock, has_zone }: Moment) -> String {
    match has_zone {
        true => format!("{clock}+00:00"),
        false if clock.time() == NaiveTime::MIN => clock.date().to_string(),
        false => clock.to_string(),
    }
}

fn are_digits(text: &[u8]) -> bool {
    !text.is_empty() && text.iter().all(u8::is_ascii_digit)
}

/// The `7` of `7.00`.
fn whole_part(text: &[u8]) -> Option<&[u8]> {
    let (whole, fraction) = text.split_at(memchr::memchr(b'.', text)?);
    let digits = whole.strip_prefix(b"-").unwrap_or(whole);
    let is_padded = matches!(digits, [b'0', _, ..]);
    let are_zeros = fraction.len() > 1 && fraction[1..].iter().all(|&digit| digit == b'0');
    (are_digits(digits) && !is_padded && are_zeros).then_some(whole)
}

/// A whole number that is written as programs write a float: `7.0`, `1e+05`, `1.2E7`.
/// `1e5` is not, since it may be a hash.
fn whole_float(text: &[u8]) -> Result<Option<f64>, RoundedId> {
    if whole_part(text).is_some() {
        return Ok(fast_float2::parse(text).ok());
    }
    let Some(mark) = memchr::memchr2(b'e', b'E', text) else {
        return Ok(None);
    };
    let (unsigned, exponent) = (text[..mark].strip_prefix(b"-"), &text[mark + 1..]);
    let (fraction, exponent) = match (unsigned.unwrap_or(&text[..mark]), exponent) {
        ([b'0'..=b'9'], [b'+', exponent @ ..]) => (&[][..], exponent),
        ([b'0'..=b'9', b'.', fraction @ ..], [b'+', exponent @ ..] | exponent)
            if are_digits(fraction) =>
        {
            (fraction, exponent)
        }
        _ => return Ok(None),
    };
    if !are_digits(exponent) || exponent.len() > 2 {
        return Ok(None);
    }
    let places = (exponent.iter()).fold(0, |sum, digit| 10 * sum + usize::from(digit - b'0'));
    if text[mark..].starts_with(b"E+") && places >= MAX_SPREADSHEET_DIGITS.max(fraction.len() + 1) {
        return Err(RoundedId);
    }
    let number = fast_float2::parse::<f64, _>(text).ok();
    Ok(number.filter(|number| number.fract() == 0.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn typed(datum: Datum) -> Result<String, RoundedId> {
        let mut bytes = Vec::new();
        let key = key(datum, &mut bytes, &mut |_| {})?;
        Ok(String::from_utf8_lossy(&bytes[key]).into())
    }

    #[test]
    fn the_spellings_of_a_value_share_its_key() {
        let noon = read_moment("2024-03-01 12:00Z", ISO_DAY).unwrap().0;
        let cases: [(Datum, &[&str]); 8] = [
            (Datum::Int(7), &["7", "7.0", "7.000", "7e+00"]),
            (Datum::Float(-1e5), &["-100000", "-1e+05", "-1.0E5"]),
            (Datum::Float(-0.0), &["0", "0.0", "-0.0"]),
            (Datum::Single(0.1), &["0.1"]),
            (Datum::Float(2.5e-7), &["2.5e-07"]),
            (Datum::Bool(true), &["true", "True", "TRUE"]),
            (Datum::Date(noon.clock.date()), &["2024-03-01T00:00:00"]),
            (Datum::Time(noon), &["2024-03-01T07:00:00.000-05:00"]),
        ];
        for (datum, spellings) in cases {
            for spelling in spellings {
                let key = key_of(spelling);
                assert!(key == *spelling || !is_plain(spelling.as_bytes()));
                assert_eq!(typed(datum), Ok(key), "{spelling}");
            }
        }
    }

    #[test]
    fn codes_that_only_look_like_numbers_keep_their_spelling() {
        let codes = "007 038.0 1.10 7. 1e5 68e01234 1.5e+00 +7 Truest 1.0.0 2024-03-01T12:00:00+x";
        for code in codes.split(' ') {
            assert_eq!(key_of(code), code);
        }
    }

    #[test]
    fn a_float_that_skips_whole_numbers_is_no_id() {
        assert_eq!(typed(Datum::Float(1e16)), Err(RoundedId));
        assert_eq!(typed(Datum::Single(2e7)), Err(RoundedId));
        for text in [
            "1.2345678901234568e+18",
            "9007199254740994.0",
            "1.23457E+11",
        ] {
            let (datum, mut bytes) = (Datum::Text(Span(0, text.len())), text.into());
            assert_eq!(key(datum, &mut bytes, &mut |_| {}), Err(RoundedId));
        }
    }
}
