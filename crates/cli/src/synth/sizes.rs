//! The sizes that a synthesised file offers itself for.

use std::ops::RangeInclusive;

/// A step is taken to last as long as the slowest link needs for this many bytes. That is 5 µs on a
/// lane of NVLink, and 100 µs on 10 Gbit/s Ethernet.
const STEP_BYTES: f64 = 128.0 * 1024.0;

pub type Sizes = RangeInclusive<u64>;

/// The two terms of a plan's time.
#[derive(Clone, Copy)]
pub struct Time {
    pub steps: u32,
    /// For each byte of the largest buffer, in bytes on the slowest link.
    pub per_byte: f64,
}

impl Time {
    /// The size from which `later` wins, rounded up to a power of two. It is taken to have more steps.
    fn overtaken_at(self, later: Self) -> Option<u64> {
        let head_start = f64::from(later.steps.saturating_sub(self.steps).max(1)) * STEP_BYTES;
        let gain = Some(self.per_byte - later.per_byte).filter(|&gain| gain > 0.0)?;
        ((head_start / gain) as u64).checked_next_power_of_two()
    }
}

/// Shares all sizes out among plans that go from few steps to few rounds. Each gets some.
pub fn share_out(plans: &[Time]) -> Vec<Sizes> {
    let mut starts = vec![0u64];
    for pair in plans.windows(2) {
        let earliest = starts[starts.len() - 1].saturating_mul(2);
        starts.push(pair[0].overtaken_at(pair[1]).unwrap_or(1 << 30).max(earliest));
    }
    let ends = starts.iter().skip(1).map(|next| next - 1).chain([u64::MAX]);
    starts.iter().zip(ends).map(|(&start, end)| start..=end).collect()
}

/// Ends a plan's sizes where a built-in would be faster, but leaves it some.
pub fn yielding(sizes: &Sizes, plan: Time, builtin: Time) -> Sizes {
    let end = plan.overtaken_at(builtin).map(|size| size.max(sizes.start().saturating_mul(2)) - 1);
    *sizes.start()..=end.unwrap_or(*sizes.end())
}

pub fn describe(sizes: &Sizes) -> String {
    match (*sizes.start(), *sizes.end()) {
        (0, u64::MAX) => "any size".into(),
        (least, u64::MAX) => format!("sizes from {least} bytes"),
        (0, most) => format!("sizes up to {most} bytes"),
        (least, most) => format!("sizes from {least} to {most} bytes"),
    }
}
