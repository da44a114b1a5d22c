//! A topology as the planner and the library see it.

use oxccl_plan::topology::HostLayout;
use oxccl_planner::Graph;

use super::Topology;

impl Topology {
    pub fn graph(&self) -> Graph {
        let mut graph = Graph::new(self.ranks as u32);
        for link in &self.links {
            graph.add_link(link.from as u32, link.to as u32, link.bandwidth);
        }
        for limit in self.shared_limits() {
            graph.share(limit.links.iter().map(|&link| link as u32), limit.bandwidth);
        }
        graph
    }

    /// The hosts, if they have been stated. Otherwise the islands, if there are any.
    pub fn layout(&self) -> Option<HostLayout> {
        self.hosts.clone().or_else(|| self.islands())
    }

    /// Runs of ranks that faster links join, and between which there are only the slowest links,
    /// all through switches. That is how a file tells of NVLinks and NICs.
    fn islands(&self) -> Option<HostLayout> {
        let slowest = self.links.iter().map(|link| link.bandwidth).min()?;
        let mut islands: Vec<_> = (0..self.ranks).collect();
        for (link, limits) in self.links.iter().zip(&self.limits_of_link) {
            let (kept, merged) = (islands[link.from], islands[link.to]);
            if link.bandwidth > slowest && kept != merged {
                islands.iter_mut().filter(|island| **island == merged).for_each(|it| *it = kept);
            }
            // A slow cable between two islands says nothing of where hosts end.
            if link.bandwidth == slowest && limits.len() == 1 {
                return None;
            }
        }
        let sizes: Vec<_> = islands.chunk_by(PartialEq::eq).map(|run| run.len() as u32).collect();
        (2..self.ranks).contains(&sizes.len()).then_some(HostLayout { sizes, whole_hosts: false })
    }
}
