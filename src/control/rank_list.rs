//! Sets of ranks in messages.

use std::fmt;

/// Keeps a message about thousands of ranks readable.
const MAX_SHOWN: usize = 32;

/// Shows as `rank 3` or `ranks [0, 1, 4-9]`.
#[derive(Clone, Debug, Default)]
pub struct RankList {
    /// The first and last of each run.
    runs: Vec<(u32, u32)>,
}

impl RankList {
    /// The ranks below `ranks` that the ascending `present` lacks.
    pub fn missing(present: impl IntoIterator<Item = u32>, ranks: u32) -> Self {
        let (mut runs, mut next) = (Vec::new(), 0);
        for rank in present.into_iter().take_while(|&rank| rank < ranks).chain([ranks]) {
            if rank > next {
                runs.push((next, rank - 1));
            }
            next = rank.saturating_add(1);
        }
        Self { runs }
    }

    pub fn is_empty(&self) -> bool {
        self.runs.is_empty()
    }

    pub fn len(&self) -> usize {
        self.runs.iter().map(|(first, last)| (last - first) as usize + 1).sum()
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.runs.iter().flat_map(|&(first, last)| first..=last)
    }

    /// The list followed by the form of a verb that agrees with it.
    pub fn with(&self, singular: &str, plural: &str) -> String {
        format!("{self} {}", if self.len() == 1 { singular } else { plural })
    }
}

impl FromIterator<u32> for RankList {
    fn from_iter<T: IntoIterator<Item = u32>>(ranks: T) -> Self {
        let mut ranks: Vec<_> = ranks.into_iter().collect();
        ranks.sort_unstable();
        let runs = ranks.chunk_by(|a, b| b - a <= 1).map(|run| (run[0], run[run.len() - 1]));
        Self { runs: runs.collect() }
    }
}

impl fmt::Display for RankList {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.len() == 1 {
            return write!(out, "rank {}", self.runs[0].0);
        }
        let run = |&(first, last): &(u32, u32)| match last - first {
            0 => first.to_string(),
            1 => format!("{first}, {last}"),
            _ => format!("{first}-{last}"),
        };
        let shown: Vec<_> = self.runs.iter().take(MAX_SHOWN).map(run).collect();
        write!(out, "ranks [{}", shown.join(", "))?;
        if self.runs.len() > MAX_SHOWN {
            write!(out, ", ... {} in all", self.len())?;
        }
        write!(out, "]")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_folded_and_long_lists_cut() {
        assert_eq!(RankList::from_iter([3, 3]).with("is", "are"), "rank 3 is");
        assert_eq!(RankList::from_iter([6, 0, 1, 4, 5]).to_string(), "ranks [0, 1, 4-6]");
        let missing = RankList::missing([0, 2], i32::MAX as u32);
        assert_eq!(missing.to_string(), "ranks [1, 3-2147483646]");
        let even = RankList::from_iter((0..100).step_by(2)).to_string();
        assert!(even.ends_with("60, 62, ... 50 in all]"), "{even}");
    }
}
