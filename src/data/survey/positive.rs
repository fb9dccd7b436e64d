//! Which of two classes is the positive one, whose probability is printed and whose recall is scored.

use crate::data::format::loose;

const POSITIVE: [&str; 3] = ["1", "true", "yes"];
/// These are conventions only as pairs, the negative one first: `F` beside `M` is none.
const PAIRS: [[&str; 2]; 4] = [
    ["n", "y"],
    ["f", "t"],
    ["neg", "pos"],
    ["negative", "positive"],
];

/// The place of the one that is positive by its name.
pub fn conventional_positive(names: [&str; 2]) -> Option<usize> {
    let names = names.map(loose);
    let is_positive = |at: usize| {
        POSITIVE.contains(&&*names[at]) || PAIRS.contains(&[&*names[1 - at], &*names[at]])
    };
    (0..2).find(|&at| is_positive(at) && !is_positive(1 - at))
}

/// The place of the conventional one, or else of the rarer, or else of the later in order.
pub fn positive_class(names: [&str; 2], rows: [u64; 2]) -> usize {
    let is_sorted = match names.map(str::parse::<f64>) {
        [Ok(first), Ok(second)] => first < second,
        _ => names[0] < names[1],
    };
    conventional_positive(names).unwrap_or(match rows[0] == rows[1] {
        true => is_sorted.into(),
        false => (rows[1] < rows[0]).into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn convention_comes_before_rarity_and_rarity_before_order() {
        for (negative, positive, rows) in [
            ("0", "1", [1, 9]),
            ("-1", "+1", [1, 9]),
            ("0.0", "1.0", [1, 9]),
            ("false", "TRUE", [1, 9]),
            ("no", "Yes", [1, 9]),
            ("N", "Y", [1, 9]),
            ("legit", "fraud", [9, 1]),
            ("M", "F", [9, 1]),
            ("Y", "X", [9, 1]),
            ("yes", "1", [9, 1]),
            ("cat", "dog", [5, 5]),
            ("9", "10", [5, 5]),
        ] {
            assert_eq!(positive_class([negative, positive], rows), 1, "{positive}");
            let swapped = positive_class([positive, negative], [rows[1], rows[0]]);
            assert_eq!(swapped, 0, "{positive}");
        }
    }
}
