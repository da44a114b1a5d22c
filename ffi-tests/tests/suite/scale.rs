//! Hundreds of ranks. With `--nocapture` these print the figures of `docs/reference/performance.md`.

use std::fs::{self, File};
use std::path::Path;
use std::ptr::null_mut;
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use oxccl_ffi_tests::api::*;
use oxccl_ffi_tests::*;

use crate::memcheck::{HOST_FLAGS, has_valgrind};
use crate::programs::{compile, install};

/// Holds all ranks until the last process has started. Unlike a [`Worker`]'s exchanges, they sleep.
fn id_once_all_are_there(worker: &Worker) -> UniqueId {
    // SAFETY: the path is a C string. All ranks but one find that it exists.
    unsafe { libc::mkfifo(c"gate".as_ptr(), 0o600) };
    fs::create_dir_all(format!("there/{}", worker.index)).unwrap();
    if worker.index == 0 {
        while fs::read_dir("there").unwrap().count() < worker.ranks {
            thread::sleep(Duration::from_millis(10));
        }
        fs::write("id", unique_id().0).unwrap();
        // Left open for ranks that have yet to reach it.
        std::mem::forget(File::options().read(true).write(true).open("gate").unwrap());
    }
    File::open("gate").unwrap();
    UniqueId(fs::read("id").unwrap().try_into().unwrap())
}

fn microseconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_micros() as u64
}

/// From this line of `/proc/self/status`.
pub fn kibibytes(field: &str) -> u64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

/// Open descriptors, and KiB of private and of shared memory.
fn resources() -> [u64; 3] {
    let descriptors = fs::read_dir("/proc/self/fd").unwrap().count() as u64;
    [descriptors, kibibytes("RssAnon:"), kibibytes("RssShmem:")]
}

fn start_and_all_reduce(ranks: usize, hosts: usize) {
    let job = Job::new(Executor::Host, ranks).hosts(&vec![ranks / hosts; hosts]);
    let outcome = job.deadline(Duration::from_secs(300)).launch(|worker| {
        nccl();
        let before = resources();
        let (id, mut comm) = (id_once_all_are_there(worker), null_mut());
        let started = microseconds();
        ok!(ncclCommInitRank(&mut comm, ranks as i32, id, worker.index as i32));
        let (ended, ready) = (microseconds(), resources());
        let rank = Rank::at(worker, comm);
        Case { count: 16, ..Case::new(Collective::AllReduce) }.run(&rank);
        let (used, gate) = (resources(), u64::from(worker.index == 0));
        // The call gives a rank at most 16 peers, whatever their number is.
        let [space, mappings] = mapped("oxccl");
        assert!(space <= 64 << 10 && mappings <= 20, "{mappings} mappings of {space} KiB");

        let mut most = [
            !started,
            ended,
            ready[0] - before[0] - gate,
            used[1] - before[1],
            used[2] - before[2],
        ];
        let (place, kind, op) = (most.as_mut_ptr().cast(), Type::U64 as i32, Op::Max as i32);
        ok!(ncclAllReduce(place, place, most.len(), kind, op, comm, null_mut()));
        let [not_first_start, last_end, descriptors, private, shared] = most;
        assert!(descriptors <= 24, "a rank holds {descriptors} descriptors");
        if worker.index == 0 {
            let milliseconds = (last_end - !not_first_start) as f64 / 1e3;
            println!(
                "{ranks} ranks on {hosts} hosts: init {milliseconds:.1} ms; at most {descriptors} \
                 descriptors, {private} KiB private, {shared} KiB shared"
            );
        }
        rank.destroy();
    });
    let lines = outcome.iter().flat_map(|outcome| outcome.output.lines());
    lines.filter(|line| line.contains(" ranks on ")).for_each(|line| println!("{line}"));
}

#[test]
fn up_to_256_ranks_on_one_host() {
    [16, 64, 256].into_iter().for_each(|ranks| start_and_all_reduce(ranks, 1));
}

#[test]
fn up_to_256_ranks_on_hosts_of_eight() {
    [16, 64, 256].into_iter().for_each(|ranks| start_and_all_reduce(ranks, ranks / 8));
}

/// KiB of address space, and the number of mappings, that this process has of a file in memory.
pub fn mapped(file: &str) -> [u64; 2] {
    let maps = fs::read_to_string("/proc/self/maps").unwrap();
    let lines = maps.lines().filter(|line| line.contains(&format!("memfd:{file} ")));
    lines.fold([0, 0], |[kibibytes, mappings], line| {
        let mut bounds = line.split(['-', ' ']).map(|at| u64::from_str_radix(at, 16).unwrap());
        let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
        [kibibytes + (end - start) / 1024, mappings + 1]
    })
}

/// The buffers that carry the messages change hands with every call.
#[test]
fn a_rank_maps_and_touches_little_more_than_its_own_links() {
    const RANKS: u64 = 24;
    const LINK_KIBIBYTES: u64 = 324;
    Job::new(Executor::Host, RANKS as usize).run(|rank| {
        let mut buffers = [[0u8; 64 * RANKS as usize]; 2];
        let [input, output] = buffers.each_mut().map(|buffer| buffer.as_mut_ptr());
        let (kind, before) = (Type::U8 as i32, kibibytes("VmPTE:"));
        for _ in 0..100 {
            ok!(ncclAlltoAll(input, output, 64, kind, rank.comm, null_mut()));
        }
        let own = 2 * (RANKS - 1) * LINK_KIBIBYTES;
        let ([space, mappings], tables) = (mapped("oxccl"), kibibytes("VmPTE:") - before);
        assert!((own..own * 3 / 2).contains(&space) && mappings <= RANKS, "{space} {mappings}");
        // A page table takes a 512th of what it maps.
        assert!(tables <= 3 * own / 512, "{tables} KiB of page tables");
    });
}

/// With a mapping for each pair, 256 such ranks would pass `vm.max_map_count`.
#[test]
fn the_ranks_of_one_process_share_their_mappings() {
    const RANKS: usize = 12;
    const BYTES: usize = 64 << 10;
    Job::new(Executor::Host, RANKS).threads(true).launch(|worker| {
        let mut rank = Rank::join(worker);
        rank.device.uses_library_memory = true;
        let [input, output] =
            [rank.index as u8, 0].map(|byte| Buffer::new(&rank.device, &vec![byte; RANKS * BYTES]));
        worker.barrier();
        for _ in 0..3 {
            ok!(ncclAlltoAll(
                input.at(0),
                output.at(0),
                BYTES,
                Type::U8 as i32,
                rank.comm,
                null_mut()
            ));
        }
        assert!(output.read().chunks(BYTES).zip(0..).all(|(part, from)| part == [from; BYTES]));
        worker.barrier();
        // Each rank maps the header for itself, and the heap's owner writes through its segments.
        let [[_, links], [_, heap]] = ["oxccl", "oxccl-heap"].map(mapped);
        assert!(links.max(heap) <= 2 * RANKS as u64, "{links} and {heap} mappings");
        worker.barrier();
        rank.destroy();
    });
}

#[test]
fn a_communicator_or_a_block_costs_the_same_however_many_are_alive() {
    if !has_valgrind() {
        return;
    }
    let prefix = install();
    let mut command = Executor::Host.command(&[], Path::new("valgrind"));
    command.args(["--tool=callgrind", "--instr-atstart=no", "--callgrind-out-file=counts"]);
    command.args(["--fair-sched=yes", "--read-inline-info=no"]).current_dir(&prefix);
    command.arg(compile(prefix.path(), "ffi-tests/c/crowd.c", HOST_FLAGS));
    run_to_success(&mut command, Duration::from_secs(300));
    let instructions = |dump: usize, name: String| -> u64 {
        let dump = fs::read_to_string(prefix.path().join(format!("counts.{dump}"))).unwrap();
        assert!(dump.contains(&name), "no count of {name}");
        dump.lines().find_map(|line| line.strip_prefix("totals: ")).unwrap().parse().unwrap()
    };
    for (first, kind) in [(1, "blocks"), (3, "communicators")] {
        let few = instructions(first, format!("few {kind}"));
        let many = instructions(first + 1, format!("many {kind}"));
        println!("{kind}: {few} instructions among few, {many} among many");
        assert!(few > 0 && many < few * 4 / 3, "{kind}: {few} instructions, then {many}");
    }
}

#[test]
fn twenty_communicators_are_light_and_grow_with_use() {
    const COMMUNICATORS: u64 = 20;
    let outcome = Job::new(Executor::Host, 8).launch(|worker| {
        let ids: Vec<_> = (0..COMMUNICATORS).map(|_| worker.unique_id()).collect();
        nccl();
        let (before, started) = (resources(), microseconds());
        let create_and_use = |id| {
            let mut comm = null_mut();
            ok!(ncclCommInitRank(&mut comm, 8, id, worker.index as i32));
            let rank = Rank::at(worker, comm);
            Case { count: 1, ..Case::new(Collective::AllReduce) }.run(&rank);
            rank
        };
        let ranks: Vec<_> = ids.into_iter().map(create_and_use).collect();
        let (after, milliseconds) =
            (resources(), (microseconds() - started) / 1000 / COMMUNICATORS);
        let [descriptors, private, shared] =
            [0, 1, 2].map(|kind| after[kind].saturating_sub(before[kind]) / COMMUNICATORS);
        let report = format!(
            "each of {COMMUNICATORS} communicators: {milliseconds} ms, {descriptors} descriptors, \
             {private} KiB private, {shared} KiB shared"
        );
        assert!(descriptors <= 8 && private + shared <= 512, "{report}");
        worker.barrier();
        Case { count: 1 << 18, ..Case::new(Collective::AllReduce) }.run(&ranks[0]);
        assert!(resources()[2] >= after[2] + 1024);
        if worker.index == 0 {
            println!("{report}");
        }
        ranks.into_iter().for_each(Rank::destroy);
    });
    let lines = outcome.iter().flat_map(|outcome| outcome.output.lines());
    lines.filter(|line| line.starts_with("each of")).for_each(|line| println!("{line}"));
}
