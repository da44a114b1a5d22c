//! Schedules that are planned at init for NVLinks that no built-in fits.

use super::counts::report::Report;
use super::*;

/// Two GPUs, and the NVLinks between them.
type Links = [(usize, usize, usize)];

/// A DGX-1 without the double link between GPUs 0 and 1.
#[rustfmt::skip]
const LINK_DOWN: &Links = &[
    (1, 3, 2), (2, 3, 2), (2, 6, 2), (6, 7, 2), (5, 7, 2), (4, 5, 2), (0, 4, 2), (0, 2, 1),
    (1, 2, 1), (1, 5, 1), (5, 6, 1), (4, 6, 1), (4, 7, 1), (3, 7, 1), (0, 3, 1),
];
/// The first five GPUs of a DGX-1.
const FIVE_GPUS: &Links =
    &[(0, 1, 2), (1, 3, 2), (2, 3, 2), (0, 4, 2), (0, 2, 1), (1, 2, 1), (0, 3, 1)];

fn links_between(links: &Links, a: usize, b: usize) -> usize {
    links.iter().find(|link| [(a, b), (b, a)].contains(&(link.0, link.1))).map_or(0, |link| link.2)
}

fn topology_file(gpus: usize, links: &Links) -> String {
    let bus_id = |gpu: usize| format!("0000:{:02x}:00.0", 0x1a + 2 * gpu);
    let mut file = String::from(r#"<system version="1"><cpu numaid="0">"#);
    for gpu in 0..gpus {
        file += &format!(r#"<pci busid="{}"><gpu>"#, bus_id(gpu));
        for peer in (0..gpus).filter(|&peer| links_between(links, gpu, peer) > 0) {
            let (target, count) = (bus_id(peer), links_between(links, gpu, peer));
            file += &format!(r#"<nvlink target="{target}" count="{count}"/>"#);
        }
        file += "</gpu></pci>";
    }
    file + "</cpu></system>"
}

/// The most bytes that one NVLink carried in one direction. No data may go where there is none.
fn busiest_link(report: &Report, gpus: usize, links: &Links) -> f64 {
    let mut stored = vec![vec![0; gpus]; gpus];
    for line in report.lines("memory").filter(|line| line.text("home") != "host") {
        let (gpu, home) = (line.number("gpu"), line.number("home"));
        stored[gpu][home] += line.number("stored");
        stored[home][gpu] += line.number("loaded");
    }
    let pairs = (0..gpus).flat_map(|a| (0..gpus).map(move |b| (a, b))).filter(|(a, b)| a != b);
    let load = |(a, b): (usize, usize)| match links_between(links, a, b) {
        0 if stored[a][b] < 4096 => 0.0,
        count => stored[a][b] as f64 / count as f64,
    };
    pairs.map(load).fold(0.0, f64::max)
}

/// Each bound is an algorithm bandwidth, in NVLinks.
fn comes_close_to(gpus: usize, links: &Links, bounds: [(Collective, f64); 3]) {
    if !is_simulated() {
        return;
    }
    let job = on_gpus(gpus).threads(true).file("gpus.xml", topology_file(gpus, links));
    // The flags of the other protocols would count as load.
    job.env("NCCL_TOPO_FILE", "gpus.xml").env("NCCL_PROTO", "Simple").launch(|worker| {
        let rank = Rank::join(worker);
        for (collective, bound) in bounds {
            let bytes = 4 << 20;
            let segments = if collective == Collective::AllReduce { 1 } else { gpus };
            let case = Case { count: bytes / 4 / segments, ..Case::new(collective) };
            let run = || {
                worker.barrier();
                case.run(&rank);
                worker.barrier();
            };
            if rank.index == 0 {
                let share = bytes as f64 / busiest_link(&Report::of(run), gpus, links) / bound;
                println!("counted: {collective:?} by {} reaches {share:.3}", rank.last_algorithm());
                assert!((0.95..1.001).contains(&share), "{collective:?} reaches {share}");
            } else {
                run();
            }
            // Rings already fill the links into the GPU that has the fewest.
            let may_stay = collective == Collective::AllGather;
            assert!(may_stay || rank.last_algorithm() == "builtin:planned", "{collective:?}");
            worker.barrier();
        }
        Case::new(Collective::AllReduce).run(&rank);
        assert_ne!(rank.last_algorithm(), "builtin:planned");
        rank.destroy();
    });
}

#[test]
fn a_dgx1_with_a_link_down_loads_its_links_as_the_bound_does() {
    use Collective::{AllGather, AllReduce, AllToAll};
    comes_close_to(
        8,
        LINK_DOWN,
        [(AllGather, 32.0 / 7.0), (AllReduce, 22.0 / 7.0), (AllToAll, 3.0)],
    );
}

#[test]
fn five_gpus_of_a_dgx1_load_their_links_as_the_bound_does() {
    use Collective::{AllGather, AllReduce, AllToAll};
    comes_close_to(5, FIVE_GPUS, [(AllGather, 2.5), (AllReduce, 2.0), (AllToAll, 2.5)]);
}
