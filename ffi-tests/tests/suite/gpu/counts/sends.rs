//! The blocks, protocols and room that sends and receives get.

use super::*;

/// Has each of `pairs` send `bytes`, all in one group, and counts the second time.
fn count(ranks: &[Rank], pairs: &[(usize, usize)], bytes: usize) -> Report {
    let payload = |from: usize, to: usize| {
        let period = Vec::from_iter((0..251).map(|at| (at + 16 * from + to) as u8));
        period.repeat(bytes.div_ceil(period.len()))[..bytes].to_vec()
    };
    let run = || {
        let buffers = Vec::from_iter(pairs.iter().map(|&(from, to)| {
            let source = Buffer::new(&ranks[from].device, &payload(from, to));
            (source, Buffer::new(&ranks[to].device, &vec![0; bytes]))
        }));
        let report = Report::of(|| {
            group(|| {
                for (&(from, to), (source, target)) in pairs.iter().zip(&buffers) {
                    send(&ranks[from], source, bytes, to);
                    receive(&ranks[to], target, bytes, from);
                }
            });
            ranks.iter().for_each(|rank| rank.device.synchronize());
        });
        for (&(from, to), (_, target)) in pairs.iter().zip(&buffers) {
            assert!(target.read() == payload(from, to), "{bytes} bytes from {from} to {to}");
        }
        report
    };
    run();
    run()
}

fn send(rank: &Rank, source: &Buffer, bytes: usize, to: usize) {
    ok!(ncclSend(source.at(0), bytes, Type::U8 as i32, to as i32, rank.comm, rank.device.stream));
}

fn receive(rank: &Rank, target: &Buffer, bytes: usize, from: usize) {
    ok!(ncclRecv(target.at(0), bytes, Type::U8 as i32, from as i32, rank.comm, rank.device.stream));
}

fn most(report: &Report, name: &str) -> usize {
    report.of_each_gpu(name).max().unwrap()
}

/// A block fences once for a message on each of its stripes. So there is a fence for every message only
/// if each of the 32 stripes has a block.
#[test]
fn a_large_send_has_32_blocks_and_a_mib_leaves_before_its_receive_at_any_rank_count() {
    for (ranks, message_bytes) in [(2, 256 * KIB), (8, 48 * KIB), (18, 20 * KIB)] {
        with_ranks(ranks, &[], |ranks| {
            let report = count(ranks, &[(1, 0)], 8 * MIB);
            assert_eq!(most(&report, "system_fences"), (8 * MIB).div_ceil(message_bytes));

            let source = Buffer::new(&ranks[0].device, &vec![7; MIB]);
            let target = Buffer::new(&ranks[1].device, &vec![0; MIB]);
            send(&ranks[0], &source, MIB, 1);
            ranks[0].device.synchronize();
            receive(&ranks[1], &target, MIB, 0);
            assert!(target.read() == vec![7; MIB]);
        });
    }
}

#[test]
fn a_small_send_has_flags_in_place_of_a_fence() {
    with_ranks(2, &[], |ranks| {
        for bytes in [1, 512, 32 * KIB + 3, 256 * KIB] {
            let report = count(ranks, &[(0, 1), (1, 0)], bytes);
            assert_eq!([most(&report, "system_fences"), most(&report, "crossings")], [0, 1]);
            assert!(report.sent_by(0) >= 2 * bytes, "{}", report.text);
        }
    });
}

/// A block that also received would pass the crossing on in what it sent.
#[test]
fn each_peer_and_direction_has_blocks_of_its_own() {
    with_ranks(8, &[], |ranks| {
        let pairs = (0..8).flat_map(|from| (1..8).map(move |gap| (from, (from + gap) % 8)));
        let report = count(ranks, &Vec::from_iter(pairs), 256 * KIB);
        let [fences, crossings] = ["system_fences", "crossings"].map(|name| most(&report, name));
        println!("counted: sends between all of 8 ranks: {fences} fences, {crossings} crossings");
        assert!((14..=32).contains(&fences) && crossings == 1);
        let launches = report.lines("call").filter(|it| it.text("name").starts_with("cuLaunch"));
        assert_eq!(launches.map(|it| it.number("times")).sum::<usize>(), 8);
    });
}

#[test]
fn a_send_over_the_network_has_16_blocks_and_a_connection_for_each() {
    let settings = [("NCCL_P2P_DISABLE", "1"), ("NCCL_SHM_DISABLE", "1")];
    with_ranks(2, &settings, |ranks| {
        let descriptors = || std::fs::read_dir("/proc/self/fd").unwrap().count();
        let before = descriptors();
        let report = count(ranks, &[(0, 1)], 2 * MIB);
        // Every block also fences as it ends.
        assert!(most(&report, "system_fences") >= 2 * 16, "{}", report.text);
        assert!(descriptors() >= before + 2 * 16);
    });
}
