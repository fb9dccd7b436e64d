//! The items of a cell that holds a list.

use std::ops::Range;

/// Stands between the items of a list that its format knows to be one, when that is spelled out.
pub const ITEM_MARK: u8 = 0x1f;

/// Finds the items of `bytes[cell]`, without the blanks around them, or says what is wrong.
pub fn split_list(
    bytes: &[u8],
    cell: Range<usize>,
    separator: Option<u8>,
    items: &mut Vec<Range<usize>>,
) -> Result<(), &'static str> {
    items.clear();
    let text = &bytes[cell.clone()];
    let mark = match (text, separator) {
        ([], _) => return Ok(()),
        _ if text.contains(&ITEM_MARK) => ITEM_MARK,
        ([b'[', .., b']'], None | Some(b',' | b' ')) => return split_bracketed(bytes, cell, items),
        _ => separator.unwrap_or(ITEM_MARK),
    };
    let mut start = cell.start;
    for item in text.split(|&byte| byte == mark) {
        // A run of blanks is one separator.
        if !(item.is_empty() && mark == b' ') {
            items.push(trimmed(bytes, start..start + item.len()));
        }
        start += item.len() + 1;
    }
    Ok(())
}

#[inline]
pub fn trimmed(bytes: &[u8], range: Range<usize>) -> Range<usize> {
    let text = bytes[range.clone()].trim_ascii_start();
    let start = range.end - text.len();
    start..start + text.trim_ascii_end().len()
}

/// As Python prints a list, `['a', 'b']`, or NumPy an array, `[1 2]`. Inner lists are flattened.
fn split_bracketed(
    bytes: &[u8],
    cell: Range<usize>,
    items: &mut Vec<Range<usize>>,
) -> Result<(), &'static str> {
    let has_commas = bytes[cell.clone()].contains(&b',');
    let is_mark = |byte: u8| matches!(byte, b'[' | b']' | b',');
    let mut at = cell.start;
    while at < cell.end {
        let rest = &bytes[at..cell.end];
        match rest[0] {
            byte if is_mark(byte) || byte.is_ascii_whitespace() => at += 1,
            quote @ (b'\'' | b'"') => {
                let length = memchr::memchr(quote, &rest[1..])
                    .ok_or("is a list with a quote that never closes")?;
                if rest[1..=length].contains(&b'\\') {
                    return Err(
                        "is a list with a backslash escape; join its items with a separator instead",
                    );
                }
                items.push(trimmed(bytes, at + 1..at + 1 + length));
                at += length + 2;
            }
            _ => {
                let ends =
                    |&byte: &u8| is_mark(byte) || (!has_commas && byte.is_ascii_whitespace());
                let end = at + rest.iter().position(ends).unwrap_or(rest.len());
                let item = trimmed(bytes, at..end);
                items.push(match &bytes[item.clone()] {
                    b"..." => {
                        return Err(
                            "is a list that NumPy cut short; save it again after .tolist()",
                        );
                    }
                    b"None" => at..at,
                    _ => item,
                });
                at = end;
            }
        }
    }
    Ok(())
}
