//! LIBSVM's lines: a label, perhaps `qid:N`, and then `index:value` pairs.

use anyhow::Result;

use super::lines::Lines;
use super::record::RawRecord;
use super::value::{ITEM_MARK, show};

pub const COLUMNS: [&str; 4] = ["label", "qid", "features", "values"];
/// How many lines tell the format.
const PROBED_LINES: usize = 50;

fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    let end = memchr::memchr(b'#', line).unwrap_or(line.len());
    line[..end]
        .split(u8::is_ascii_whitespace)
        .filter(|word| !word.is_empty())
}

fn pair(word: &[u8]) -> Option<(&[u8], &[u8])> {
    let (index, value) = word.split_at(word.iter().position(|&byte| byte == b':')?);
    let is_index = index == b"qid" || (!index.is_empty() && index.iter().all(u8::is_ascii_digit));
    (is_index && value.len() > 1).then(|| (index, &value[1..]))
}

/// Whether most of the first lines with several words have this form. A header has not.
pub fn is_libsvm(head: &[u8]) -> bool {
    let is_number = |text: &[u8]| fast_float2::parse::<f64, _>(text).is_ok();
    let is_pair = |word: &[u8]| pair(word).is_some_and(|(_, value)| is_number(value));
    let lines = head
        .split(|&byte| byte == b'\n')
        .map(|line| Vec::from_iter(words(line)));
    let lines = Vec::from_iter(lines.filter(|words| !words.is_empty()).take(PROBED_LINES));
    let starts_well = |words: &Vec<&[u8]>| is_number(words[0]) || is_pair(words[0]);
    let with_pairs = lines.iter().filter(|words| words.len() > 1);
    let fitting = with_pairs
        .clone()
        .filter(|words| words[1..].iter().all(|&word| is_pair(word)));
    lines.first().is_some_and(starts_well) && 2 * fitting.count() > with_pairs.count()
}

/// False at the end. A line may lack its label.
pub fn read(lines: &mut Lines, record: &mut RawRecord) -> Result<bool> {
    let (position, line) = loop {
        match lines.next()? {
            None => return Ok(false),
            Some((position, line)) if words(line).next().is_some() => break (position, line),
            Some(_) => {}
        }
    };
    record.set_fields([""; COLUMNS.len()].into_iter());
    (record.position, record.error) = (position, None);
    (record.has_lists, record.is_never_blank) = (true, true);
    let mut words = words(line).peekable();
    let label = words.next_if(|word| !word.contains(&b':'));
    record.set_field(0, label.unwrap_or_default());
    let query = words.next_if(|word| word.starts_with(b"qid:"));
    record.set_field(1, query.map_or(&[], |word| &word[4..]));
    for field in [2, 3] {
        let start = record.bytes.len();
        for word in words.clone() {
            let Some((index, value)) = pair(word) else {
                record.error = Some(format!("{} is not index:value", show(word)));
                return Ok(true);
            };
            let out = &mut record.bytes;
            out.extend((out.len() > start).then_some(ITEM_MARK));
            out.extend_from_slice(if field == 2 { index } else { value });
        }
        record.fields[field] = start..record.bytes.len();
    }
    Ok(true)
}
