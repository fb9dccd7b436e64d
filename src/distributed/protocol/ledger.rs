//! A set of step numbers, kept as ranges.

use std::ops::Range;

use prost::DecodeError;
use prost::bytes::{Buf, BufMut};
use prost::encoding::{DecodeContext, WireType, message, skip_field};
use serde::{Deserialize, Serialize};

use super::{PartialSteps, StepRange};

/// The ranges ascend, and no two touch. There is about one for each worker, and the leader merges them
/// all the time, which a plain list does many times faster than a tree.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<(u64, u64)>", into = "Vec<(u64, u64)>")]
pub struct Ledger(Vec<Range<u64>>);

impl Ledger {
    pub fn add(&mut self, mut steps: Range<u64>) {
        if steps.is_empty() {
            return;
        }
        let first = self.0.partition_point(|own| own.end < steps.start);
        let touched = self.0[first..]
            .iter()
            .take_while(|own| own.start <= steps.end);
        let end = first + touched.count();
        if first < end {
            steps = steps.start.min(self.0[first].start)..steps.end.max(self.0[end - 1].end);
        }
        self.0.splice(first..end, [steps]);
    }

    pub fn add_all(&mut self, other: &Self) {
        other.ranges().for_each(|steps| self.add(steps));
    }

    pub fn remove(&mut self, steps: Range<u64>) {
        *self = self.without(&steps.into());
    }

    pub fn contains(&self, step: u64) -> bool {
        self.ending_after(step)
            .first()
            .is_some_and(|own| own.start <= step)
    }

    fn ending_after(&self, step: u64) -> &[Range<u64>] {
        &self.0[self.0.partition_point(|own| own.end <= step)..]
    }

    pub fn count(&self) -> u64 {
        self.ranges().map(|steps| steps.end - steps.start).sum()
    }

    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        self.0.iter().cloned()
    }

    /// The first run of steps inside `within` that is missing here.
    pub fn first_gap(&self, within: Range<u64>) -> Option<Range<u64>> {
        let (start, later) = match self.ending_after(within.start) {
            [own, later @ ..] if own.start <= within.start => (own.end, later),
            later => (within.start, later),
        };
        let gap = start
            ..later
                .first()
                .map_or(within.end, |next| next.start.min(within.end));
        (!gap.is_empty()).then_some(gap)
    }

    /// The first step that is missing.
    pub fn first_open(&self) -> u64 {
        self.first_gap(0..u64::MAX)
            .map_or(u64::MAX, |gap| gap.start)
    }

    pub fn covers(&self, steps: Range<u64>) -> bool {
        self.first_gap(steps).is_none()
    }

    pub fn intersection(&self, other: &Self) -> Self {
        let (mut ours, mut theirs, mut both) = (&self.0[..], &other.0[..], Vec::new());
        while let ([a, ..], [b, ..]) = (ours, theirs) {
            both.extend(Some(a.start.max(b.start)..a.end.min(b.end)).filter(|it| !it.is_empty()));
            match a.end < b.end {
                true => ours = &ours[1..],
                false => theirs = &theirs[1..],
            }
        }
        Self(both)
    }

    pub fn without(&self, other: &Self) -> Self {
        let starts = [0].into_iter().chain(other.ranges().map(|steps| steps.end));
        let ends = other.ranges().map(|steps| steps.start).chain([u64::MAX]);
        self.intersection(&Self(
            starts.zip(ends).map(|(start, end)| start..end).collect(),
        ))
    }

    /// The step after its last.
    pub fn end(&self) -> u64 {
        self.0.last().map_or(0, |steps| steps.end)
    }

    /// The same, with the steps that only some shards have.
    pub fn end_with(&self, partial: &[PartialSteps]) -> u64 {
        let ends = partial.iter().map(|partial| partial.steps.end());
        ends.fold(self.end(), u64::max)
    }
}

impl From<Range<u64>> for Ledger {
    fn from(steps: Range<u64>) -> Self {
        let mut ledger = Self::default();
        ledger.add(steps);
        ledger
    }
}

impl From<Vec<(u64, u64)>> for Ledger {
    fn from(ranges: Vec<(u64, u64)>) -> Self {
        let mut ledger = Self::default();
        for (start, end) in ranges {
            ledger.add(start..end);
        }
        ledger
    }
}

impl From<Ledger> for Vec<(u64, u64)> {
    fn from(ledger: Ledger) -> Self {
        ledger
            .ranges()
            .map(|steps| (steps.start, steps.end))
            .collect()
    }
}

/// The `Ledger` of `proto/link.proto`. Ranges that overlap or run backwards still decode to a set.
impl prost::Message for Ledger {
    fn encode_raw(&self, out: &mut impl BufMut) {
        (self.ranges()).for_each(|steps| message::encode(1, &StepRange::from(steps), out));
    }

    fn merge_field(
        &mut self,
        tag: u32,
        kind: WireType,
        bytes: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        if tag != 1 {
            return skip_field(kind, tag, bytes, context);
        }
        let mut steps = StepRange::default();
        message::merge(kind, &mut steps, bytes, context)?;
        self.add(steps.start..steps.end);
        Ok(())
    }

    fn encoded_len(&self) -> usize {
        let len = |steps| message::encoded_len(1, &StepRange::from(steps));
        self.ranges().map(len).sum()
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    /// A ledger of steps below 64, beside the same as bits.
    fn both() -> impl Strategy<Value = (Ledger, u64)> {
        prop::collection::vec((0..56_u64, 0..8_u64), 0..10).prop_map(|runs| {
            let bits = runs
                .iter()
                .fold(0, |bits, (start, len)| bits | ((1 << len) - 1) << start);
            let ranges = runs.into_iter().map(|(start, len)| (start, start + len));
            (Vec::from_iter(ranges).into(), bits)
        })
    }

    fn of_bits(bits: u64) -> Ledger {
        let steps = (0..64).filter(|step| bits >> step & 1 == 1);
        Vec::from_iter(steps.map(|step| (step, step + 1))).into()
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn it_is_a_set((a, x) in both(), (b, y) in both(), start in 0..64_u64, end in 0..64_u64) {
            prop_assert!(a.0.windows(2).all(|pair| pair[0].end < pair[1].start));
            prop_assert_eq!(a.count(), u64::from(x.count_ones()));
            prop_assert!((0..64).all(|step| a.contains(step) == (x >> step & 1 == 1)));
            prop_assert_eq!(a.intersection(&b), of_bits(x & y));
            prop_assert_eq!(a.without(&b), of_bits(x & !y));
            let from_gap = (start..end).skip_while(|&step| a.contains(step));
            let gap = Vec::from_iter(from_gap.take_while(|&step| !a.contains(step)));
            prop_assert_eq!(a.first_gap(start..end).map(Vec::from_iter), Some(gap).filter(|gap| !gap.is_empty()));
            let mut all = a;
            all.add_all(&b);
            prop_assert_eq!(all, of_bits(x | y));
        }
    }
}
