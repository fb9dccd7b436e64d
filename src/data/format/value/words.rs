//! Free text as ids: one for each word, and one for each pair of neighbours.
//!
//! The ids are part of a trained model, so characters are told apart by fixed ranges, and not by
//! Unicode's tables, which grow. `export::onnx` repeats these rules.

use std::ops::RangeInclusive;
use std::sync::LazyLock;

use murmur3::murmur3_32_of_slice;

use super::hashing::Cross;
use crate::kernels::mix;

/// A longer run of letters makes several words.
pub const MAX_LETTERS: usize = 24;
/// Blanks and punctuation.
const GAPS: [RangeInclusive<char>; 17] = [
    '\0'..='/',
    ':'..='@',
    '['..='`',
    '{'..='\u{bf}',
    '\u{589}'..='\u{589}',
    '\u{60c}'..='\u{60c}',
    '\u{61b}'..='\u{61f}',
    '\u{6d4}'..='\u{6d4}',
    '\u{964}'..='\u{965}',
    '\u{f0b}'..='\u{f14}',
    '\u{1360}'..='\u{1368}',
    '\u{2000}'..='\u{206f}',
    '\u{3000}'..='\u{303f}',
    '\u{fe00}'..='\u{fe6f}',
    '\u{feff}'..='\u{ff0f}',
    '\u{ff1a}'..='\u{ff20}',
    '\u{ff5b}'..='\u{ff65}',
];
/// Each is a word by itself: symbols, and the scripts that put no blanks between words.
const SINGLES: [RangeInclusive<char>; 9] = [
    '\u{e00}'..='\u{eff}',     // Thai and Lao
    '\u{1000}'..='\u{109f}',   // Myanmar
    '\u{1780}'..='\u{17ff}',   // Khmer
    '\u{20a0}'..='\u{2bff}',   // currencies, arrows and other symbols
    '\u{2e80}'..='\u{2fff}',   // Han radicals
    '\u{3040}'..='\u{9fff}',   // kana and Han
    '\u{f900}'..='\u{faff}',   // more Han
    '\u{ff66}'..='\u{ff9f}',   // half-width kana
    '\u{1f000}'..='\u{3ffff}', // emoji and rare Han
];

/// A word's id is the sum of its letters' codes, each times the factor of its place. With codes of
/// 32 bits and factors of 26, that fits 63.
pub static FACTORS: LazyLock<[u64; MAX_LETTERS]> =
    LazyLock::new(|| std::array::from_fn(|place| mix(0, place as u64) >> 38 | 1));

/// One word, for RE2.
pub static PATTERN: LazyLock<String> = LazyLock::new(|| {
    let range = |range: &RangeInclusive<char>| {
        let [first, last] = [range.start(), range.end()].map(|&end| u32::from(end));
        format!(r"\x{{{first:x}}}-\x{{{last:x}}}")
    };
    let [gaps, singles] = [&GAPS[..], &SINGLES].map(|all| String::from_iter(all.iter().map(range)));
    format!("[^{gaps}{singles}]{{1,{MAX_LETTERS}}}|[{singles}]")
});

/// Its lower case, by way of the upper one, which joins σ and ς.
pub fn folded(letter: char) -> char {
    let mut capitals = letter.to_uppercase();
    let capital = capitals.next().filter(|_| capitals.len() == 0);
    (capital.unwrap_or(letter).to_lowercase().next()).unwrap_or(letter)
}

pub fn code(letter: char) -> u32 {
    murmur3_32_of_slice(folded(letter).encode_utf8(&mut [0; 4]).as_bytes(), 0)
}

/// The id of each word, in order.
pub fn word_ids(text: &str) -> Vec<u64> {
    let (mut ids, mut place, factors) = (Vec::new(), MAX_LETTERS, &*FACTORS);
    for letter in text.chars() {
        let is_in = |ranges: &[RangeInclusive<char>]| {
            !letter.is_ascii_alphanumeric() && ranges.iter().any(|range| range.contains(&letter))
        };
        if is_in(&GAPS) {
            place = MAX_LETTERS;
            continue;
        }
        let is_single = is_in(&SINGLES);
        if is_single || place == MAX_LETTERS {
            ids.push(0);
            place = 0;
        }
        *ids.last_mut().expect("a word has begun") += u64::from(code(letter)) * factors[place];
        place = if is_single { MAX_LETTERS } else { place + 1 };
    }
    ids
}

/// The different ids of its words and pairs.
pub fn text_ids(text: &str) -> Vec<u64> {
    let words = word_ids(text);
    let pair = |pair: &[u64]| Cross::default().with(pair[0]).with(pair[1]).key();
    let mut ids = Vec::from_iter(words.windows(2).map(pair).chain(words.iter().copied()));
    ids.sort_unstable();
    ids.dedup();
    ids
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_are_found_in_any_script_and_letter_case() {
        for (text, words) in [
            ("Don't  PANIC—it's 42!", "don t panic it s 42"),
            ("ОТЛИЧНО, «Ёж»", "отлично ёж"),
            ("ΟΔΟΣ οδος", "οδοσ οδοσ"),
            ("很好，USB线👍", "很 好 usb 线 👍"),
            ("अच्छा है। جيد،جدا", "अच्छा है جيد جدا"),
            ("abcdefghijklmnopqrstuvwxyz", "abcdefghijklmnopqrstuvwx yz"),
        ] {
            let each = words.split(' ').map(word_ids);
            assert!(each.clone().all(|ids| ids.len() == 1), "{words}");
            assert_eq!(word_ids(text), Vec::from_iter(each.flatten()), "{text}");
        }
        assert!(word_ids(" ... ").is_empty());
    }

    #[test]
    fn a_text_is_the_set_of_its_words_and_ordered_pairs() {
        assert_eq!(text_ids("not good, not good").len(), 4);
        assert_ne!(text_ids("good not"), text_ids("not good"));
        assert_ne!(word_ids("tea"), word_ids("eat"));
    }
}
