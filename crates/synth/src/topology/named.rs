//! The topologies that have names.

use super::{Switch, Topology, check_ranks};
use crate::{Invalid, bare, ensure};

/// The DGX-1's GPUs lie on two cycles: one of double NVLinks, one of single ones.
const DGX1_DOUBLE: [usize; 8] = [0, 1, 3, 2, 6, 7, 5, 4];
const DGX1_SINGLE: [usize; 8] = [0, 2, 1, 5, 6, 4, 7, 3];
const AMD4_CYCLE: [usize; 4] = [0, 1, 3, 2];
/// One of the two groups of four within which links are faster.
const AMD8_GROUP: [usize; 4] = [0, 2, 3, 5];

impl Topology {
    pub const NAMES: [&str; 12] = [
        "dgx1",
        "dgx2",
        "ndv2",
        "ndv4",
        "ndv5",
        "amd4",
        "amd8",
        "ring",
        "line",
        "star",
        "fullyconnected",
        "hubandspoke",
    ];

    /// Finds one of [`Self::NAMES`], in any case and with any `_` and `-`. Another name gives
    /// `None`. Machines have a rank count of their own, and the shapes need one.
    pub fn named(name: &str, ranks: Option<usize>) -> Result<Option<Self>, Invalid> {
        let name = &*bare(name);
        if !Self::NAMES.contains(&name) {
            return Ok(None);
        }
        let own = match name {
            "amd4" => Some(4),
            "dgx1" | "ndv2" | "ndv4" | "ndv5" | "amd8" => Some(8),
            "dgx2" => Some(16),
            _ => None,
        };
        let count = own.or(ranks);
        let count =
            count.ok_or_else(|| Invalid(format!("a {name} needs a rank count: give -n")))?;
        ensure!(ranks.is_none_or(|ranks| ranks == count), "{name} has {count} ranks: leave out -n");
        check_ranks(count)?;
        let bandwidth = |a: usize, b: usize| match name {
            "dgx1" | "ndv2" => 2 * on_cycle(&DGX1_DOUBLE, a, b) + on_cycle(&DGX1_SINGLE, a, b),
            "amd4" => on_cycle(&AMD4_CYCLE, a, b),
            "amd8" => 5 + u32::from(AMD8_GROUP.contains(&a) == AMD8_GROUP.contains(&b)),
            "ring" => [1, count - 1].contains(&a.abs_diff(b)).into(),
            "line" => (a.abs_diff(b) == 1).into(),
            "star" => (a == 0 || b == 0).into(),
            _ => 1,
        };
        let port =
            |rank| Switch::port(&format!("rank {rank}"), vec![rank], (0..count).collect(), 1);
        let switches = match name {
            "dgx2" | "ndv4" | "ndv5" | "hubandspoke" => (0..count).flat_map(port).collect(),
            _ => Vec::new(),
        };
        let name = if own.is_some() { name.to_owned() } else { format!("{name}{count}") };
        let topology = Self::new(name, count, bandwidth, switches)?;
        Ok(Some(if own.is_some() { topology.on_one_host() } else { topology }))
    }

    /// For a machine with a NIC beside each GPU, how many times faster a GPU's NVLinks are than its NIC.
    pub(super) fn nvlink_to_nic(&self) -> Option<u32> {
        match &*self.name {
            "ndv4" => Some(300 / 25),
            "ndv5" => Some(450 / 50),
            _ => None,
        }
    }
}

fn on_cycle(cycle: &[usize], a: usize, b: usize) -> u32 {
    let mut sides = cycle.iter().zip(cycle.iter().cycle().skip(1));
    sides.any(|side| side == (&a, &b) || side == (&b, &a)).into()
}
