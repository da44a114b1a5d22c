//! Counts at both ends of the range.

use std::ptr::null_mut;
use std::slice;

use oxccl_ffi_tests::*;

on_both_executors! {
    fn every_small_count(executor) {
        for ranks in [2, 3] {
            Job::new(executor, ranks).run(|rank| {
                let mut rng = crate::properties::seeded(14);
                for count in 0..=executor.choose(300, 70) {
                    for collective in Collective::STANDARD {
                        Case { count, ..Case::random_of(collective, &mut rng, ranks, 1) }.run(rank);
                    }
                }
            });
        }
    }

    /// Past every threshold at which the library changes its algorithm, protocol or way to copy.
    fn large_buffers(executor) {
        for ranks in [2, 3] {
            Job::new(executor, ranks).run(|rank| {
                let mut rng = crate::properties::seeded(15);
                for bytes in [3 << 20, executor.choose(70 << 20, 9 << 20)] {
                    for collective in Collective::STANDARD {
                        let case = Case::random_of(collective, &mut rng, ranks, 1);
                        let segments = if collective.wide_buffers() == (false, false) { 1 } else { ranks };
                        Case { count: bytes / segments / case.data_type.bytes() + 3, ..case }.run(rank);
                    }
                }
            });
        }
    }
}

/// In place and checked in place, since copies of buffers this large would not fit everywhere.
#[test]
fn a_count_past_2_to_the_31() {
    const COUNT: usize = (1 << 31) + 5;
    // A prime period, so that an offset that wraps at a power of two shows.
    let pattern = |factor: u8| {
        (0..65_521)
            .map(|at: u32| (at % 251) as u8)
            .map(|value| value.wrapping_mul(factor))
            .collect::<Vec<_>>()
    };
    let job = Job::new(Executor::Host, 2)
        .file("sum.xml", crate::plans::allreduce(&format!(r#"minBytes="{COUNT}""#)));
    job.env("MSCCL_XML_FILES", "sum.xml").run(|rank| {
        let mut memory = vec![0xa5u8; COUNT + 1];
        let (comm, stream, kind) = (rank.comm, rank.device.stream, Type::U8 as i32);
        let ours = pattern(rank.index as u8 + 1);
        for part in memory[..COUNT].chunks_mut(ours.len()) {
            part.copy_from_slice(&ours[..part.len()]);
        }
        let start = memory.as_mut_ptr();
        let holds = |count: usize, factor: u8| {
            // SAFETY: `memory` is that long, and no call is running.
            let (data, expected) =
                (unsafe { slice::from_raw_parts(start, count) }, pattern(factor));
            data.chunks(expected.len()).all(|part| *part == expected[..part.len()])
        };

        ok!(ncclAllReduce(start, start, COUNT, kind, Op::Sum as i32, comm, stream));
        assert!(holds(COUNT, 3) && rank.last_algorithm() == "sum.xml");
        ok!(ncclAllReduce(start, start, COUNT - 1, kind, Op::Sum as i32, comm, stream));
        assert!(holds(COUNT - 1, 6) && rank.last_algorithm().starts_with("builtin:"));
        ok!(ncclReduce(start, start, COUNT - 1, kind, Op::Sum as i32, 1, comm, stream));
        if rank.index == 1 {
            ok!(ncclSend(start, COUNT - 1, kind, 0, comm, stream));
        } else {
            ok!(ncclRecv(start, COUNT - 1, kind, 1, comm, stream));
        }
        assert!(holds(COUNT - 1, 12));
        assert_eq!(memory[COUNT - 1..], [pattern(3)[(COUNT - 1) % ours.len()], 0xa5]);
        drop(memory);
        all_gather_past_4_gibibytes(rank);
    });
}

/// Only the segment that crosses 4 GiB has memory of its own where it arrives. Each of the others is
/// one period of memory, mapped over and over.
fn all_gather_past_4_gibibytes(rank: &Rank) {
    // A prime number of the largest pages.
    const PERIOD: usize = 61 << 16;
    const COUNT: usize = (1usize << 31).next_multiple_of(PERIOD);
    let pattern = |owner: usize| {
        let mut bytes = vec![0; PERIOD];
        fastrand::Rng::with_seed(owner as u64).fill(&mut bytes);
        bytes
    };
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: a fresh mapping, whose parts are then replaced by files of their length.
    let output = unsafe {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        let start = libc::mmap(null_mut(), 2 * COUNT, access, flags, -1, 0);
        assert_ne!(start, libc::MAP_FAILED);
        libc::madvise(start, 2 * COUNT, libc::MADV_HUGEPAGE);
        for segment in (0..2).filter(|&segment| (rank.index, segment) != (0, 1)) {
            let file = libc::memfd_create(c"period".as_ptr(), 0);
            let contents = if segment == rank.index { pattern(segment) } else { vec![0; PERIOD] };
            assert_eq!(libc::write(file, contents.as_ptr().cast(), PERIOD), PERIOD as isize);
            for at in (segment * COUNT..).step_by(PERIOD).take(COUNT / PERIOD) {
                let flags = libc::MAP_SHARED | libc::MAP_FIXED | libc::MAP_POPULATE;
                assert_eq!(
                    libc::mmap(start.add(at), PERIOD, access, flags, file, 0),
                    start.add(at)
                );
            }
        }
        slice::from_raw_parts_mut(start.cast::<u8>(), 2 * COUNT)
    };
    let (start, kind) = (output.as_mut_ptr(), Type::U8 as i32);
    let own = start.wrapping_add(rank.index * COUNT);
    ok!(ncclAllGather(own, start, COUNT, kind, rank.comm, null_mut()));
    for (owner, segment) in output.chunks(COUNT).enumerate() {
        let (expected, periods) = (pattern(owner), if rank.index < owner { COUNT } else { 1 });
        assert!(segment.chunks(PERIOD).take(periods).all(|part| part == expected));
    }
}

#[test]
fn streamed_results_are_right_in_a_buffer_that_is_not_aligned_for_its_type() {
    Job::new(Executor::Host, 2).run(|rank| {
        let (count, stream) = (2 << 20, rank.device.stream);
        let values =
            |factor: usize| (0..count).flat_map(move |at| ((factor * at) as f64).to_ne_bytes());
        let input = Buffer::new(&rank.device, &values(1).collect::<Vec<_>>());
        let output = Buffer::new(&rank.device, &vec![0; 8 * count + 8]);
        ok!(ncclAllReduce(
            input.at(0),
            output.at(4),
            count,
            Type::F64 as i32,
            0,
            rank.comm,
            stream
        ));
        assert!(values(2).eq(output.read()[4..][..8 * count].iter().copied()));
    });
}
