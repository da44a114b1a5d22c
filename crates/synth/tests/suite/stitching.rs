use oxccl_plan::Plan;
use oxccl_synth::{Cluster, Gateway, Kind, Network, Schedule};

use crate::collectives::roots;
use crate::{Deadline, problem, topology, written};

fn relay(gateways: &[(usize, usize)]) -> Network {
    Network::Relay(
        gateways.iter().map(|&(sender, receiver)| Gateway { sender, receiver }).collect(),
    )
}

fn stitch(cluster: &Cluster, kind: Kind, chunks: u32) -> (Schedule, Plan) {
    let problem = problem(cluster.topology().clone(), kind.name(), roots(kind));
    let schedule = problem.stitch(cluster, chunks, &Deadline::new()).unwrap().plans.remove(0);
    let plan = written(&problem, &schedule);
    (schedule, plan)
}

#[test]
fn every_collective_is_stitched_on_every_network() {
    for network in
        [relay(&[(0, 1)]), relay(&[(0, 0), (2, 1)]), Network::FullyConnected, Network::HubAndSpoke]
    {
        let cluster = Cluster::new(topology("line:3"), 3, &network, 1).unwrap();
        for kind in Kind::ALL {
            stitch(&cluster, kind, 2);
        }
    }
}

#[test]
fn the_ndv2_relay_sends_one_message_between_two_hosts() {
    let cluster = Cluster::new(topology("ndv2"), 3, &relay(&[(0, 1)]), 1).unwrap();
    let (schedule, plan) = stitch(&cluster, "alltoall".parse().unwrap(), 1);
    let mut crossings = Vec::new();
    for (rank, program) in (0..).zip(&plan.programs) {
        for (_, step) in program.steps() {
            let remote = step.outgoing().filter(|link| link.peer / 8 != rank / 8);
            crossings.extend(remote.map(|link| (rank, link.peer, step.count)));
        }
    }
    crossings.sort_unstable();
    assert_eq!(
        crossings,
        [(0, 9), (0, 17), (8, 1), (8, 17), (16, 1), (16, 9)].map(|(a, b)| (a, b, 64))
    );
    // Gather, the network beside the local all-to-all, scatter.
    assert_eq!((schedule.cost().steps, schedule.rounds_by_step()[2]), (6, 128));
}

#[test]
fn an_all_gather_crosses_to_each_host_once() {
    let cluster = Cluster::new(topology("hubandspoke:4"), 4, &Network::FullyConnected, 1).unwrap();
    assert_eq!(stitch(&cluster, "allgather".parse().unwrap(), 1).0.rounds_by_step(), [3, 1, 9]);
}
