//! What a plan's file says of the hosts that it was made for.

use std::fmt;

use super::Cluster;
use crate::verify::limits::MAX_RANKS;

/// Runs of consecutive ranks, each of which is on one host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostLayout {
    /// The ranks in each run.
    pub sizes: Vec<u32>,
    /// Whether each run is a whole host. Otherwise runs are *islands*, of which a host may have several.
    pub whole_hosts: bool,
}

impl HostLayout {
    pub fn regular(hosts: u32, ranks_per_host: u32) -> Self {
        Self { sizes: vec![ranks_per_host; hosts as usize], whole_hosts: true }
    }

    /// Reads sizes such as `8,3`, in which `4x8` stands for `8,8,8,8`. They must add up to `ranks`.
    pub fn parse(text: &str, ranks: u32, whole_hosts: bool) -> Option<Self> {
        let number = |text: &str| text.trim().parse().ok().filter(|n| (1..=MAX_RANKS).contains(n));
        let (mut sizes, mut left) = (Vec::new(), ranks);
        for item in text.split(',') {
            let (count, size) = item.split_once('x').unwrap_or(("1", item));
            let (count, size) = (number(count)?, number(size)?);
            left = left.checked_sub(count * size)?;
            sizes.extend((0..count).map(|_| size));
        }
        (left == 0).then_some(Self { sizes, whole_hosts })
    }

    /// The sizes as [`Self::parse`] reads them.
    pub fn spelling(&self) -> String {
        let item = |equal: &[u32]| match equal {
            [size] => size.to_string(),
            _ => format!("{}x{}", equal.len(), equal[0]),
        };
        self.sizes.chunk_by(PartialEq::eq).map(item).collect::<Vec<_>>().join(",")
    }

    /// The cluster in which each run is a host.
    pub fn cluster(&self) -> Cluster {
        Cluster::new(self.sizes.iter().enumerate().flat_map(|(run, &n)| (0..n).map(move |_| run)))
    }

    /// Whether a cluster with as many ranks is laid out so.
    pub fn fits(&self, cluster: &Cluster) -> bool {
        let mut ranks = 0..cluster.ranks();
        let is_on_one_host = |&size: &u32| {
            let mut hosts = ranks.by_ref().take(size as usize).map(|rank| cluster.host_of(rank));
            let first = hosts.next();
            hosts.all(|host| Some(host) == first)
        };
        self.sizes.iter().all(is_on_one_host)
            && (!self.whole_hosts || cluster.hosts().len() == self.sizes.len())
    }
}

impl fmt::Display for HostLayout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (count, noun) = (self.sizes.len(), if self.whole_hosts { "host" } else { "island" });
        let sizes = match self.sizes.iter().all(|&size| size == self.sizes[0]) {
            true => self.sizes[0].to_string(),
            false => self.sizes.iter().map(u32::to_string).collect::<Vec<_>>().join(", "),
        };
        match (count, self.whole_hosts) {
            (1, _) => f.write_str("ranks on one host"),
            (_, true) => write!(f, "{count} {noun}s of {sizes} consecutive ranks"),
            _ => write!(f, "{count} {noun}s of {sizes} consecutive ranks, each within a host"),
        }
    }
}
