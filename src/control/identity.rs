//! What status, warnings and traces call a communicator and its ranks.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::RankList;

/// All ranks of a communicator have the same.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Identity {
    /// It is also the `commHash` of the communicator's properties.
    pub id: u64,
    /// The config's `commName`.
    pub name: Option<String>,
    /// The id of the communicator whose ranks the global ones are, or zero if they are the launcher's.
    pub numbering: u64,
    /// It is empty if they equal the communicator's own ranks.
    global_ranks: Vec<u32>,
}

/// What one rank knows towards its communicator's identity.
#[derive(Default, Serialize, Deserialize)]
pub struct Proposal {
    pub name: Option<String>,
    /// The numbering and the global rank that it has in another communicator.
    pub inherited: Option<(u64, u32)>,
    pub from_launcher: Option<u32>,
}

impl Identity {
    /// Gives one with no name, whose own ranks count as global.
    pub(super) fn plain(id: u64) -> Self {
        Self { id, numbering: id, ..Self::default() }
    }

    /// Takes the first name, and the first numbering in which all ranks have different numbers.
    pub(super) fn agreed(id: u64, proposals: &[Proposal]) -> Self {
        let inherited = || {
            let (numbering, _) = proposals.first()?.inherited?;
            let number = |own: &Proposal| Some(own.inherited.filter(|it| it.0 == numbering)?.1);
            Some((numbering, distinct(proposals.iter().map(number))?))
        };
        let launched = || Some((0, distinct(proposals.iter().map(|own| own.from_launcher))?));
        let (numbering, mut global_ranks) = inherited().or_else(launched).unwrap_or((id, vec![]));
        if (0..).zip(&global_ranks).all(|(rank, &global)| rank == global) {
            global_ranks = Vec::new();
        }
        let name = proposals.iter().find_map(|own| own.name.clone().filter(|it| !it.is_empty()));
        Self { id, name, numbering, global_ranks }
    }

    pub fn global_rank(&self, rank: u32) -> u32 {
        self.global_ranks.get(rank as usize).copied().unwrap_or(rank)
    }

    /// Gives nothing if they equal the communicator's own ranks.
    pub fn global_ranks(&self) -> Option<RankList> {
        (!self.global_ranks.is_empty()).then(|| self.global_ranks.iter().copied().collect())
    }

    pub fn title(&self) -> Title {
        Title { id: self.id, name: self.name.clone() }
    }
}

fn distinct(numbers: impl Iterator<Item = Option<u32>>) -> Option<Vec<u32>> {
    let numbers: Vec<_> = numbers.collect::<Option<_>>()?;
    (RankList::from_iter(numbers.iter().copied()).len() == numbers.len()).then_some(numbers)
}

/// Shows a communicator's id, and its name as a quoted string.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Title {
    pub id: u64,
    pub name: Option<String>,
}

impl fmt::Display for Title {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:016x}", self.id)?;
        self.name.iter().try_for_each(|name| write!(out, " {name:?}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn global_ranks_are_inherited_or_the_launchers_if_those_tell_all_ranks_apart() {
        let numbers = |inherited: [Option<(u64, u32)>; 2], launched: [u32; 2]| {
            let proposals = [0, 1].map(|rank| Proposal {
                name: None,
                inherited: inherited[rank],
                from_launcher: Some(launched[rank]),
            });
            let identity = Identity::agreed(9, &proposals);
            (identity.numbering, [0, 1].map(|rank| identity.global_rank(rank)))
        };
        assert_eq!(numbers([Some((7, 5)), Some((7, 2))], [3, 4]), (7, [5, 2]));
        assert_eq!(numbers([Some((7, 5)), Some((8, 2))], [3, 4]), (0, [3, 4]));
        assert_eq!(numbers([Some((7, 5)), None], [3, 3]), (9, [0, 1]));
    }
}
