//! Calls among emulated ranks, held to the same reference as on x86-64.

use fastrand::Rng;
use oxccl_ffi_tests::*;

fn job(ranks: usize) -> Job {
    Job::new(Executor::Host, ranks)
}

/// With larger pages, qemu 7 cannot map a file past its end, so `ncclMemAlloc` has no heap to lend from.
fn lending_job(ranks: usize) -> Job {
    job(ranks).env("QEMU_PAGESIZE", "4096")
}

/// Every collective runs at random sizes, types and placements, on both kinds of memory.
fn random_calls(job: Job) {
    job.run(|rank| {
        let mut rng = Rng::with_seed(rank.ranks as u64);
        for (round, max_bytes) in
            [256, 4 << 10, 4 << 10, 64 << 10, 64 << 10].into_iter().enumerate()
        {
            let mut device = rank.device;
            device.uses_library_memory = round % 2 == 0;
            for collective in Collective::STANDARD {
                Case::random_of(collective, &mut rng, rank.ranks, max_bytes)
                    .run(&Rank { device, ..*rank });
            }
        }
    });
}

#[test]
fn pages_have_64_kib() {
    // SAFETY: a plain query.
    assert_eq!(unsafe { libc::sysconf(libc::_SC_PAGESIZE) }, 64 << 10);
}

#[test]
fn ranks_as_processes() {
    random_calls(job(2));
    random_calls(lending_job(3).env("NCCL_BUFFSIZE", "12345"));
}

#[test]
fn ranks_as_threads() {
    random_calls(job(5).threads(true));
}

#[test]
fn ranks_on_two_hosts() {
    random_calls(job(3).hosts(&[2, 1]));
}

#[test]
fn every_type_with_every_operator() {
    job(3).threads(true).run(|rank| {
        for (data_type, op) in Type::ALL.into_iter().flat_map(|it| Op::ALL.map(|op| (it, op))) {
            Case { count: 75, data_type, op, ..Case::new(Collective::AllReduce) }.run(rank);
        }
    });
}

/// The first call offers the heap, and the second lends from it.
#[test]
fn long_calls_on_the_librarys_memory() {
    let outcome = lending_job(2).env("NCCL_DEBUG", "INFO").run(|rank| {
        let mut device = rank.device;
        device.uses_library_memory = true;
        let _keeps_the_heap = Buffer::new(&device, &[0; 1 << 16]);
        for seed in 0..2 {
            let case = Case { count: 50_000, seed, ..Case::new(Collective::AllGather) };
            case.run(&Rank { device, ..*rank });
        }
    });
    assert!(outcome.is_none_or(|ran| ran.output.contains("memory is read directly")));
}
