//! The topologies that have names.

use oxccl_plan::topology::Pattern;

use super::{Switch, Topology, check_ranks};
use crate::{Invalid, bare, ensure};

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
        let pattern = Pattern::named(name);
        let bandwidth = |a, b| pattern.map_or(1, |pattern| pattern.bandwidth(count, a, b));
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
