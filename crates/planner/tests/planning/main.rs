//! The planner's bounds and plans, against known optima and against each other.

mod bounds;
mod graphs;
mod pipelining;
mod shares;
mod startup;

use oxccl_plan::Collective;
use oxccl_plan::catalog::Verified;
use oxccl_planner::{Graph, Limits, Planned, bound, plan, rate};

/// A plan that has been held to the verifier, its limits and its graph, with its share of the
/// bound in thousandths.
fn checked(graph: &Graph, collective: Collective, root: u32, limits: &Limits) -> (Planned, u64) {
    let bound = bound(graph, collective, root).unwrap();
    let planned = plan(graph, &bound, limits);
    let verified = Verified::new(planned.plan.clone(), planned.placements()).unwrap();
    assert_eq!(verified.remarks, []);
    assert!(limits.msccl_blocks || verified.footprint.blocks <= limits.blocks);
    assert!(planned.plan.shape.chunks_per_segment <= limits.chunks);
    for (connection, path) in &planned.paths {
        assert!(connection.channel < limits.channels);
        let mut at = connection.sender;
        for (hop, &link) in path.iter().enumerate() {
            assert!(graph.ends(link).0 == at && (hop == 0 || at >= graph.ranks()), "{path:?}");
            at = graph.ends(link).1;
        }
        assert_eq!(at, connection.receiver);
    }
    assert_eq!(rate(graph, &planned.plan, &planned.paths), Ok(planned.rate));
    assert!(planned.rate <= bound.rate, "{collective} beats its bound");
    let share = planned.rate.per_mille_of(bound.rate);
    (planned, share)
}
