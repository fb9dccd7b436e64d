//! A 32-bit float means the shortest decimal that names it, as it does in a CSV file: its 0.7 is
//! 0.7, and not 0.699999988.

/// Adding this leaves a double no bits for a fraction.
const ROUNDER: f64 = (3u64 << 51) as f64;

/// By a float's exponent: the largest power of ten that keeps its neighbours less than 1 apart.
/// 0 where there is none, or where a double would not hold ten times that exactly.
const SCALES: [f64; 256] = {
    let (mut scales, mut exponent) = ([0.0; 256], 149);
    let (mut scale, mut gap) = (1.0, 0.5);
    while scale < 1e22 {
        scales[exponent] = scale;
        (exponent, gap) = (exponent - 1, gap / 2.0);
        if 10.0 * scale * gap < 1.0 {
            scale *= 10.0;
        }
    }
    scales
};

/// At most one decimal at that scale names the float, and one with a further digit always does.
#[inline(always)]
pub fn widen(single: f32) -> f64 {
    let scale = SCALES[usize::from((single.to_bits() >> 23) as u8)];
    let rounded = |scale: f64| (f64::from(single) * scale + ROUNDER - ROUNDER) / scale;
    let names_it = |decimal: f64| (decimal as f32).to_bits() == single.to_bits();
    // By arithmetic, since a choice between the two decimals is a branch that cannot be foreseen.
    let further_digit = 10 - 9 * u8::from(names_it(rounded(scale)));
    let decimal = rounded(scale * f64::from(further_digit));
    if names_it(decimal) {
        decimal
    } else {
        through_text(single)
    }
}

fn through_text(single: f32) -> f64 {
    if single == 0.0 || !single.is_finite() {
        return single.into();
    }
    fast_float2::parse(ryu::Buffer::new().format_finite(single)).expect("a float's digits parse")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_single_widens_to_the_double_of_its_text() {
        let powers_of_two = (0..255).map(|exponent| exponent << 23);
        let spread = (0..u32::MAX).step_by(9973).chain(powers_of_two);
        let short = (0..20_000).map(|thousandths| thousandths as f32 / 1000.0);
        for single in spread.map(f32::from_bits).chain(short) {
            let (ours, expected) = (widen(single), through_text(single));
            assert!(ours == expected || single.is_nan(), "{ours} for {single}");
        }
        assert_eq!(widen(0.7), 0.7);
    }
}
