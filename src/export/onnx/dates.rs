//! From seconds since 1970 to the part of a date that a feature reads.

use chrono::{DateTime, NaiveDate};

use super::builder::{Builder, Value};
use super::proto::DataType;
use crate::job::{DatePart, Zone};

const DAY: i64 = 86_400;
/// No zone's rules change outside these years.
const YEARS: [i32; 2] = [1830, 2101];

/// Doubles, with NaN for a missing one, or one that is listed in `missing`. Without a zone, times
/// are taken as they come.
pub fn date_part(
    onnx: &Builder,
    times: Value,
    part: DatePart,
    zone: Option<Zone>,
    missing: &[i64],
) -> Value {
    let op = |op, value, operand: i64| onnx.op_scalar(op, value, operand);
    let is_missing = onnx.op("IsNaN", &[times]);
    let times = onnx.op("Where", &[is_missing, onnx.scalar(0f64), times]);
    // A cast rounds towards 1970, which is upwards before it.
    let cut = onnx.cast(times, DataType::Int64);
    let is_late = onnx.op("Greater", &[onnx.cast(cut, DataType::Double), times]);
    let utc = onnx.op("Sub", &[cut, onnx.cast(is_late, DataType::Int64)]);
    let seconds = zone.map_or(utc, |zone| onnx.op("Add", &[utc, offsets(onnx, utc, zone)]));
    let is_listed =
        (missing.iter()).flat_map(|&mark| [utc, seconds].map(|time| op("Equal", time, mark)));
    let is_missing = is_listed.fold(is_missing, |a, b| onnx.op("Or", &[a, b]));
    let clock = op("Mod", seconds, DAY);
    let days = op("Div", onnx.op("Sub", &[seconds, clock]), DAY);
    let double = |value| onnx.cast(value, DataType::Double);
    let numbers = match part {
        DatePart::Days => {
            let share = onnx.op_scalar("Div", double(clock), DAY as f64);
            onnx.op("Add", &[double(days), share])
        }
        DatePart::Month => double(months(onnx, days)),
        // 1970 began on a Thursday.
        DatePart::Weekday => double(op("Mod", op("Add", days, 3), 7)),
        DatePart::Hour => double(op("Div", clock, 3600)),
    };
    onnx.op("Where", &[is_missing, onnx.scalar(f64::NAN), numbers])
}

/// The calendar repeats after 400 years. Counted from March, a year has its leap day last.
fn months(onnx: &Builder, days: Value) -> Value {
    const DAYS_IN_400_YEARS: i64 = 146_097;
    const MARCH_2000: i64 = 11_017;
    let op = |op, value, operand: i64| onnx.op_scalar(op, value, operand);
    let (add, sub) = (
        |a, b| onnx.op("Add", &[a, b]),
        |a, b| onnx.op("Sub", &[a, b]),
    );
    let day = op("Mod", op("Sub", days, MARCH_2000), DAYS_IN_400_YEARS);
    let leaps = sub(op("Div", day, 1460), op("Div", day, 36_524));
    let leaps = add(leaps, op("Div", day, DAYS_IN_400_YEARS - 1));
    let year = op("Div", sub(day, leaps), 365);
    let leaps = sub(op("Div", year, 4), op("Div", year, 100));
    let day_of_year = sub(day, add(op("Mul", year, 365), leaps));
    // Every five months from March have 153 days.
    let from_march = op("Div", op("Add", op("Mul", day_of_year, 5), 2), 153);
    op("Add", op("Mod", op("Add", from_march, 2), 12), 1)
}

/// How far the zone's clocks are ahead at each time.
fn offsets(onnx: &Builder, seconds: Value, zone: Zone) -> Value {
    let offset_at = |seconds| {
        let time = DateTime::from_timestamp(seconds, 0).expect("it lies within the years");
        i64::from(zone.offset_at(time.naive_utc()))
    };
    let [first, last] = YEARS.map(|year| NaiveDate::from_yo_opt(year, 1).unwrap_or_default());
    let start = DAY * i64::from(first.to_epoch_days());
    let (mut changes, mut offsets) = (vec![i64::MAX], vec![offset_at(start)]);
    for day in first.to_epoch_days()..last.to_epoch_days() {
        let (mut before, mut after) = (DAY * i64::from(day), DAY * i64::from(day + 1));
        let old = offset_at(before);
        if old == offset_at(after) {
            continue;
        }
        offsets.push(offset_at(after));
        while after - before > 1 {
            let middle = before.midpoint(after);
            *if offset_at(middle) == old {
                &mut before
            } else {
                &mut after
            } = middle;
        }
        changes.push(after);
    }
    let passed = onnx.op(
        "GreaterOrEqual",
        &[onnx.unsqueeze(seconds), onnx.list(&changes)],
    );
    let passed = onnx.sum_of_last(onnx.cast(passed, DataType::Int64));
    onnx.op("Gather", &[onnx.list(&offsets), passed])
}
