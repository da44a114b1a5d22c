//! Built-ins on GPUs that are not all joined alike.

use super::*;

/// A DGX-1 whose GPUs have the simulator's bus ids, in a shuffled order.
fn dgx1() -> String {
    let numbers = [5, 0, 7, 2, 4, 1, 3, 6];
    let doubles = [0, 1, 3, 2, 6, 7, 5, 4];
    let singles = [0, 2, 1, 5, 6, 4, 7, 3];
    let bus_id = |gpu: usize| format!("0000:{:02x}:00.0", 0x1a + 2 * numbers[gpu]);
    let mut file = String::from(r#"<system version="1"><cpu numaid="0">"#);
    for gpu in 0..8 {
        file += &format!(r#"<pci busid="{}"><gpu>"#, bus_id(gpu));
        for (cycle, count) in [(doubles, 2), (singles, 1)] {
            let at = cycle.iter().position(|&member| member == gpu).unwrap();
            for target in [1, 7].map(|ahead| bus_id(cycle[(at + ahead) % 8])) {
                file += &format!(r#"<nvlink target="{target}" count="{count}"/>"#);
            }
        }
        file += "</gpu></pci>";
    }
    file + "</cpu></system>"
}

#[test]
fn a_dgx1_from_a_file_gets_rings_and_trees_along_its_links() {
    if !is_simulated() {
        return;
    }
    let job = on_gpus(8).simulator(&["--name", "Tesla V100-SXM2-32GB"]).file("dgx1.xml", dgx1());
    let outcome = job.env("NCCL_TOPO_FILE", "dgx1.xml").env("NCCL_DEBUG", "INFO").run(|rank| {
        use Collective::{AllGather, AllReduce, Broadcast, Reduce, ReduceScatter};
        for collective in [AllReduce, AllGather, ReduceScatter, Broadcast, Reduce] {
            for count in [3, 20_001] {
                Case { count, ..Case::new(collective) }.run(rank);
                assert!(!rank.last_algorithm().ends_with("shot"), "{}", rank.last_algorithm());
            }
        }
    });
    let Some(Outcome { output, .. }) = outcome else { return };
    assert_eq!(output.matches("ndv2 machine").count(), 8, "{output}");
    // The cycle of double links, in the shuffled numbering.
    assert!(output.contains("[0, 2, 7, 3, 6, 1, 4, 5]"), "{output}");
}

#[test]
fn a_bad_topology_file_fails_init_with_its_line() {
    let job = on_gpus(2).file("bad.xml", "<system>\n<cpu><pci/></cpu></system>");
    job.env("NCCL_TOPO_FILE", "bad.xml").launch(|seat| {
        let (mut comm, id) = (std::ptr::null_mut(), seat.unique_id());
        let code = call!(ncclCommInitRank(&mut comm, 2, id, seat.index as i32));
        assert_failure(code, INVALID_USAGE, &["bad.xml", "line 2", "lacks busid"]);
    });
}
