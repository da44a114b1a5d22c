//! The cores that a thread may run on, and how crowded they are.

use std::collections::VecDeque;
use std::ops::Range;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use serde::{Deserialize, Serialize};

use super::sysfs::Sysfs;

/// A set of cores. It is kept as ranges, since every rank sends its own to all others.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cores(Vec<Range<u16>>);

impl Cores {
    /// The cores that this thread may run on. If the kernel does not say, all are taken to be open.
    pub fn allowed() -> Self {
        let Ok(allowed) = sched_getaffinity(None) else {
            return (0..std::thread::available_parallelism().map_or(1, usize::from)).collect();
        };
        (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect()
    }

    /// Reads a list in the kernel's format, such as `0-15,32`.
    pub(super) fn parse(list: &str) -> Option<Self> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.parse().ok()?..last.parse::<u16>().ok()?.checked_add(1)?)
        };
        list.split(',').map(range).collect::<Option<_>>().map(Self)
    }

    pub(super) fn contains_all(&self, others: &Self) -> bool {
        others.iter().all(|core| self.0.iter().any(|range| range.contains(&(core as u16))))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().cloned().flatten().map(usize::from)
    }
}

impl FromIterator<usize> for Cores {
    fn from_iter<T: IntoIterator<Item = usize>>(cores: T) -> Self {
        let mut ranges = Vec::<Range<u16>>::new();
        for core in cores.into_iter().map(|core| core as u16) {
            match ranges.last_mut().filter(|last| last.end == core) {
                Some(last) => last.end += 1,
                None => ranges.push(core..core + 1),
            }
        }
        Self(ranges)
    }
}

/// Keeps this thread to those of its cores that are on a NUMA node. It stays as it is if none is,
/// or if the kernel refuses.
pub fn run_on_node(node: u32) {
    let cores = Cores::parse(&Sysfs::at("/sys").cores_of(node)).unwrap_or_default();
    let allowed = sched_getaffinity(None).unwrap_or_default();
    let mut both = CpuSet::new();
    let is_allowed = |&core: &usize| core < CpuSet::MAX_CPU && allowed.is_set(core);
    cores.iter().filter(is_allowed).for_each(|core| both.set(core));
    // The kernel refuses an empty set.
    let _ = sched_setaffinity(None, &both);
}

/// For the ranks under one kernel: their number, divided by the most that can run at once.
///
/// Their sets may overlap in any way, so that number is the size of a largest matching. The search
/// does not recurse, as it may pass through every core and callers may have small stacks.
pub(super) fn crowding(ranks: &[&Cores]) -> f64 {
    let end = ranks.iter().flat_map(|cores| &cores.0).map(|range| usize::from(range.end)).max();
    let mut holders = vec![None; end.unwrap_or(0)];
    // For each core that a search has reached: the rank that would move there, and the core it leaves.
    let mut moves = vec![None; holders.len()];
    let mut place = |rank: usize| {
        let mut movers = VecDeque::from([(rank, None)]);
        while let Some((mover, left)) = movers.pop_front() {
            for core in ranks[mover].iter() {
                if moves[core].is_some() {
                    continue;
                }
                moves[core] = Some((mover, left));
                if let Some(holder) = holders[core] {
                    movers.push_back((holder, Some(core)));
                    continue;
                }
                let mut free = Some(core);
                while let Some((core, (mover, left))) = free.and_then(|at| Some((at, moves[at]?))) {
                    (holders[core], free) = (Some(mover), left);
                }
                moves.fill(None);
                return true;
            }
        }
        // The cores that it reached lead to no free one, so later searches skip them.
        false
    };
    let running = (0..ranks.len()).filter(|&rank| place(rank)).count();
    ranks.len() as f64 / running.max(1) as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn crowding_is_right_for_sets_that_overlap() {
        for (lists, expected) in [
            ("0-1 0-1", 1.0),
            ("0-1 0-1 0-1", 1.5),
            ("0-3 0-1 1 0-2", 1.0),
            // These have as many cores as ranks in all, but two share one.
            ("0 0 1-7", 1.5),
            // No two of these are equal, and none holds another.
            ("0-1 1-2 0,2 0-1 3-7", 1.25),
            ("0-1 0-2 1-2 1", 4.0 / 3.0),
        ] {
            let sets: Vec<_> = lists.split(' ').map(|list| Cores::parse(list).unwrap()).collect();
            assert_eq!(crowding(&Vec::from_iter(&sets)), expected, "{lists}");
        }
    }

    #[test]
    fn lists_read_as_the_kernel_writes_them() {
        assert_eq!(Cores::parse("0-2,5,6"), Some(Cores(vec![0..3, 5..6, 6..7])));
        assert_eq!(Cores::from_iter([0, 1, 2, 5, 6]), Cores(vec![0..3, 5..7]));
        assert_eq!(["", "0-", "65535"].map(Cores::parse), [None, None, None]);
    }
}
