//! How close plans and built-ins come to the optimum of a topology.

use std::fmt;
use std::path::PathBuf;

use oxccl_plan::builtin::{Algorithm, Builtin};
use oxccl_plan::catalog::Entry;
use oxccl_plan::topology::{Cluster, Distance, HostLayout, Path};
use oxccl_plan::{Collective, Plan};
use oxccl_planner::{Bound, Error, Graph, bound, rate, spread};
use oxccl_synth::Topology;

use crate::synth::input::{self, ClusterArgs};

/// The built-ins that serve large calls.
const FOR_LARGE_CALLS: [Algorithm; 8] = [
    Algorithm::OneShot,
    Algorithm::TwoShot,
    Algorithm::Pairwise,
    Algorithm::Hierarchical,
    Algorithm::TwoStep,
    Algorithm::Ring,
    Algorithm::DoubleTree,
    Algorithm::Tree { arity: 2 },
];
/// A built-in is generated only if it has fewer instances than this over the square of its ranks.
const MAX_BUILTIN_SIZE: u32 = 1 << 19;

/// A share of the optimum, in thousandths and rounded down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Share(pub u64);

impl fmt::Display for Share {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}%", self.0 / 10, self.0 % 10)
    }
}

/// What plans are made for and judged on.
pub struct Target {
    pub name: String,
    pub graph: Graph,
    pub layout: Option<HostLayout>,
    /// The ranks as built-ins see them.
    pub cluster: Cluster,
}

impl Target {
    /// Without a layout, all ranks count as one host.
    pub fn of(topology: &Topology) -> Self {
        let layout = topology.layout();
        let one_host = || Cluster::one_host(topology.ranks() as u32);
        let cluster = layout.as_ref().map_or_else(one_host, HostLayout::cluster).wired(|host| {
            let path = |&from: &u32, &to: &u32| Path {
                nvlinks: topology.bandwidth(from as usize, to as usize),
                distance: Distance::Local,
            };
            let row = |from| host.ranks().iter().map(|to| path(from, to)).collect();
            host.ranks().iter().map(row).collect()
        });
        Self { name: topology.name().to_owned(), graph: topology.graph(), layout, cluster }
    }

    pub fn share(&self, plan: &Plan, optimum: &Bound) -> Result<Share, Error> {
        let rate = rate(&self.graph, plan, &spread(&self.graph, plan)?)?;
        Ok(Share(rate.per_mille_of(optimum.rate)))
    }

    /// The fastest of the built-ins that keep to the links, if any does.
    pub fn best_builtin(
        &self,
        collective: Collective,
        root: u32,
        optimum: &Bound,
    ) -> Option<(Builtin, Share)> {
        let (cluster, ranks) = (&self.cluster, self.cluster.ranks());
        // More instances help only by taking other rings, or by leaving a host through other ranks.
        let mut counts = vec![1, cluster.host(0).ring_count()];
        counts.extend((cluster.host_count() > 1).then(|| cluster.largest_host()));
        counts.retain(|&instances| instances == 1 || instances * ranks * ranks < MAX_BUILTIN_SIZE);
        counts.dedup();
        let mut best: Option<(Builtin, Share)> = None;
        for algorithm in FOR_LARGE_CALLS.into_iter().filter(|it| it.serves(collective, ranks)) {
            for &instances in &counts {
                let cluster = cluster.clone();
                let builtin = Builtin { algorithm, collective, cluster, root, instances };
                let programs = (0..ranks).map(|rank| builtin.program(rank)).collect();
                let plan = Plan { shape: builtin.shape(), programs };
                match self.share(&plan, optimum) {
                    Ok(share @ Share(1000)) => return Some((builtin, share)),
                    Ok(share) if best.as_ref().is_none_or(|best| share > best.1) => {
                        best = Some((builtin, share));
                    }
                    _ => {}
                }
            }
        }
        best
    }
}

#[derive(clap::Args)]
pub struct TopologyArgs {
    /// Judge the plans on this topology: a name or a file, as `oxccl synth` takes it
    #[arg(long, value_name = "TOPOLOGY")]
    topology: Option<PathBuf>,
    /// Ranks of a shape, or of each host
    #[arg(short = 'n', long, requires = "topology")]
    ranks: Option<usize>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

impl TopologyArgs {
    pub fn target(&self) -> Result<Option<Target>, Box<dyn std::error::Error>> {
        match &self.topology {
            Some(topology) => {
                let host = input::topology(topology, self.ranks)?;
                let cluster = self.cluster.around(&host)?;
                Ok(Some(Target::of(cluster.as_ref().map_or(&host, |cluster| cluster.topology()))))
            }
            None if self.cluster.hosts.is_some() => Err("--hosts needs --topology".into()),
            None => Ok(None),
        }
    }
}

/// What follows the verdict of a sound plan that keeps to the links.
pub fn judge(entry: &Entry, target: &Target) -> Result<String, Error> {
    let (plan, name) = (&entry.verified.plan, &target.name);
    let (collective, root) = (plan.shape.collective, plan.shape.root);
    spread(&target.graph, plan)?;
    let optimum = match bound(&target.graph, collective, root) {
        Err(Error::Custom) => return Ok(format!("; keeps to the links of {name}")),
        optimum => optimum?,
    };
    let share = target.share(plan, &optimum)?;
    let builtin = match target.best_builtin(collective, root, &optimum) {
        Some((builtin, share)) => format!("the best built-in, {}, has {share}", builtin.algorithm),
        None => "no built-in keeps to its links".to_owned(),
    };
    Ok(format!("; {share} of the optimum on {name}, set by {}; {builtin}", optimum.cut))
}
