//! Sets of ranks, as ranges.

use std::fmt;

use serde::Serialize;

/// A line shows this many ranges, and then how many ranks it left out.
const SHOWN_MAX: usize = 8;

/// Inclusive ranges, ascending and apart.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Ranges(pub Vec<[u32; 2]>);

impl Ranges {
    /// The numbers from `start` up to but not including `end` that are not in `present`, which is
    /// sorted. The work is in proportion to `present`, however wide the span.
    pub fn gaps(present: &[u32], start: u32, end: u32) -> Self {
        let mut ranges = Vec::new();
        let mut next = start;
        for &number in present.iter().filter(|number| (start..end).contains(number)).chain([&end]) {
            if next < number {
                ranges.push([next, number - 1]);
            }
            next = number.saturating_add(1);
        }
        Self(ranges)
    }

    /// `numbers` must be ascending.
    pub fn of(numbers: impl Iterator<Item = u32>) -> Self {
        let mut ranges: Vec<[u32; 2]> = Vec::new();
        for number in numbers {
            match ranges.last_mut() {
                Some([_, last]) if number - 1 == *last => *last = number,
                _ => ranges.push([number, number]),
            }
        }
        Self(ranges)
    }

    pub fn of_unsorted(mut numbers: Vec<u32>) -> Self {
        numbers.sort_unstable();
        numbers.dedup();
        Self::of(numbers.into_iter())
    }

    /// From ranges that are in order, and may touch or overlap.
    pub fn joined(mut ranges: Vec<[u32; 2]>) -> Self {
        ranges.dedup_by(|[first, last], [_, end]| {
            let is_joined = *first <= end.saturating_add(1);
            *end = if is_joined { *last.max(end) } else { *end };
            is_joined
        });
        Self(ranges)
    }

    pub fn overlaps(&self, other: &Self) -> bool {
        let begins_in = |a: &Self, b: &Self| a.0.iter().any(|[first, _]| b.contains(*first));
        begins_in(self, other) || begins_in(other, self)
    }

    /// In words, for ranges that were cut short from `total` numbers.
    pub fn counting(&self, total: u64) -> String {
        let shown = &self.0[..self.0.len().min(SHOWN_MAX)];
        let each = shown.iter().map(|[first, last]| match first == last {
            true => first.to_string(),
            false => format!("{first}-{last}"),
        });
        let text = Vec::from_iter(each).join(", ");
        match total.saturating_sub(count(shown)) {
            0 => text,
            more => format!("{text} and {more} more"),
        }
    }

    pub fn contains(&self, number: u32) -> bool {
        let candidate = self.0.partition_point(|[_, last]| *last < number);
        self.0.get(candidate).is_some_and(|[first, _]| *first <= number)
    }

    pub fn count(&self) -> u64 {
        count(&self.0)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

fn count(ranges: &[[u32; 2]]) -> u64 {
    ranges.iter().map(|[first, last]| u64::from(last - first) + 1).sum()
}

impl fmt::Display for Ranges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.counting(self.count()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_shown_as_a_few_ranges() {
        assert_eq!(Ranges::gaps(&[0, 1, 3, 3, 7, 99], 0, 10).to_string(), "2, 4-6, 8-9");
        assert_eq!(Ranges::gaps(&[], 0, u32::MAX).count(), u64::from(u32::MAX));
        assert!(Ranges::gaps(&[0, 1], 2, 2).is_empty());
        let even: Vec<_> = (0..100).step_by(2).collect();
        assert_eq!(
            Ranges::gaps(&even, 0, 100).to_string(),
            "1, 3, 5, 7, 9, 11, 13, 15 and 42 more"
        );
    }
}
