//! The built-in registry. Machines, sizes and protocols are those of MSCCL's registry, which its
//! authors measured with their own runtime. They have not been measured with oxccl.

use super::{Offer, Recipe, Rule, Scope};
use crate::Collective::{AllReduce, AllToAll};
use crate::Protocol::{LL, LL128, Simple};
use crate::builtin::Algorithm::{self, Relay, Ring, ThreeStep, TwoShot, TwoStep};
use crate::{Collective, Protocol};

const KB: u64 = 1000;
const MB: u64 = 1000 * KB;
const ANY: u64 = u64::MAX;
const RANKS_PER_HOST: u32 = 8;

/// The name, which starts with the machine type; the collective; host counts; the first size and
/// the one past the last; the algorithm, its instances and protocol; the priority.
type Line = (&'static str, Collective, &'static str, u64, u64, Algorithm, u32, Protocol, i32);

#[rustfmt::skip]
const LINES: [Line; 10] = [
    ("ndv2-alltoall-relay", AllToAll, "2-", MB, ANY, Relay, 8, Simple, 0),
    ("ndv4-allreduce-allpairs-2", AllReduce, "1", 512, 82_944, TwoShot, 2, LL, 0),
    ("ndv4-allreduce-allpairs-4", AllReduce, "1", 82_944, 458_752, TwoShot, 4, LL, 0),
    ("ndv4-allreduce-ring-ll", AllReduce, "1", 458_752, 2_129_920, Ring, 32, LL, 0),
    ("ndv4-allreduce-ring", AllReduce, "1", 2_129_920, 22_806_528, Ring, 32, LL128, 0),
    ("ndv4-allreduce-ring-wide", AllReduce, "1", 256 * KB, 20 * MB, Ring, 32, LL128, -1),
    ("ndv4-alltoall-twostep-few", AllToAll, "2,4", KB, ANY, TwoStep, 1, Simple, 0),
    ("ndv4-alltoall-twostep-ll128", AllToAll, "8,16,32,64", MB, 32 * MB, TwoStep, 1, LL128, 0),
    ("ndv4-alltoall-twostep", AllToAll, "8,16,32", 32 * MB, ANY, TwoStep, 1, Simple, 0),
    ("ndv4-alltoall-threestep", AllToAll, "64", 32 * MB, ANY, ThreeStep, 1, Simple, 0),
];

fn rule(line: Line) -> Rule {
    let (name, collective, hosts, from, below, algorithm, instances, protocol, priority) = line;
    let scope = Scope {
        machine: name.split('-').next().map(str::to_owned),
        hosts: hosts.parse().expect("the registry's host counts are well formed"),
        ranks_per_host: Some(RANKS_PER_HOST),
        bytes: from..=if below == ANY { ANY } else { below - 1 },
        ..Scope::default()
    };
    let offer = Offer::Builtin(Recipe { algorithm, collective, instances, protocol });
    Rule { name: Some(name.into()), priority, scope, offer }
}

pub fn entries() -> Vec<Rule> {
    LINES.map(rule).into()
}

/// The entries that apply without being named. The all-reduces do not, since they would displace the
/// fast kernels, which cross fewer links and which MSCCL's runtime did not have.
pub fn default_entries() -> Vec<Rule> {
    LINES.into_iter().filter(|line| line.1 != AllReduce).map(rule).collect()
}

pub fn entry(name: &str) -> Option<Rule> {
    LINES.into_iter().find(|line| line.0.eq_ignore_ascii_case(name)).map(rule)
}
