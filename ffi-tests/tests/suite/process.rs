//! The library inside someone else's process: its threads, signals, streams, exit and forks.

use std::path::PathBuf;
use std::process::Command;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::time::Duration;
use std::{fs, thread};

use oxccl_ffi_tests::api::*;
use oxccl_ffi_tests::*;

fn job(ranks: usize) -> Job {
    Job::new(Executor::Host, ranks).deadline(Duration::from_secs(60))
}

pub fn init_all(comms: &mut [Comm]) -> Code {
    call!(ncclCommInitAll(comms.as_mut_ptr(), comms.len() as i32, null()))
}

pub fn receive_byte(byte: &mut u8, peer: i32, comm: Comm) -> Code {
    call!(ncclRecv(byte, 1, Type::U8 as i32, peer, comm, null_mut()))
}

/// Runs `body` in a child, and gives its process id.
pub fn fork(body: impl FnOnce()) -> u32 {
    // SAFETY: the job's other threads hold no lock that `body` needs.
    let child = unsafe { libc::fork() };
    if child == 0 {
        body();
        // SAFETY: ends the child.
        unsafe { libc::_exit(0) }
    }
    child.try_into().unwrap()
}

/// Gives the child's wait status.
pub fn wait_for(child: u32) -> i32 {
    let mut status = -1;
    // SAFETY: the pointer is to a local.
    assert_eq!(unsafe { libc::waitpid(child as i32, &mut status, 0) }, child as i32);
    status
}

/// A rank's descriptor of its host's shared memory.
pub fn shared_file(process: u32) -> PathBuf {
    let files = fs::read_dir(format!("/proc/{process}/fd")).unwrap();
    let is_ours = |path: &PathBuf| {
        fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains("memfd:oxccl "))
    };
    files.map(|entry| entry.unwrap().path()).find(is_ours).unwrap()
}

#[test]
fn a_watchdog_aborts_the_communicators_of_a_stalled_group_one_by_one() {
    job(1).launch(|_| {
        let mut comms = [null_mut(); 4];
        assert_success(init_all(&mut comms), "init");
        let addresses = comms.map(|comm| comm as usize);
        let watchdog = thread::spawn(move || {
            thread::sleep(Duration::from_millis(500));
            addresses.into_iter().for_each(|comm| ok!(ncclCommAbort(comm as Comm)));
        });
        let mut bytes = [0; 3];
        ok!(ncclGroupStart());
        // Rank 0 is done at once; ranks 1 and 2 wait for ever.
        ok!(ncclSend(&mut bytes[0], 1, Type::U8 as i32, 3, comms[0], null_mut()));
        for rank in [1, 2] {
            assert_success(receive_byte(&mut bytes[rank], 3, comms[rank]), "receive");
        }
        assert_failure(call!(ncclGroupEnd()), INVALID_USAGE, &["abort"]);
        watchdog.join().unwrap();
    });
}

#[test]
fn groups_work_in_exit_handlers() {
    static COMM: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(null_mut());
    extern "C" fn destroy_in_a_group() {
        // Relaxed: the same thread stored it.
        group(|| ok!(ncclCommDestroy(COMM.load(Ordering::Relaxed))));
        fs::write("destroyed", "").unwrap();
    }
    let outcome = job(1).launch(|worker| {
        let rank = Rank::join(worker);
        group(|| ());
        // Relaxed: as above.
        COMM.store(rank.comm, Ordering::Relaxed);
        // SAFETY: registers a plain function.
        unsafe { libc::atexit(destroy_in_a_group) };
    });
    assert!(outcome.is_none_or(|outcome| outcome.folder.path().join("destroyed").exists()));
}

#[test]
fn closed_standard_streams_stay_closed() {
    for apart in ["0", "1"] {
        let job = job(2).env("NCCL_SHM_DISABLE", apart).env("NCCL_DEBUG_FILE", "log");
        job.launch(|worker| {
            // SAFETY: nothing in a rank reads its standard input.
            let is_open = || unsafe { libc::fcntl(0, libc::F_GETFD) } != -1;
            // SAFETY: as above.
            unsafe { libc::close(0) };
            let rank = Rank::join(worker);
            Case::new(Collective::AllReduce).run(&rank);
            // The library's threads may be about to move a descriptor that they have just got.
            while is_open() {
                thread::sleep(Duration::from_millis(1));
            }
            rank.destroy();
        });
    }
}

#[test]
fn a_copy_of_the_descriptor_such_as_a_fork_holds_keeps_no_memory() {
    use std::os::unix::fs::MetadataExt;
    job(2).launch(|worker| {
        let rank = Rank::join(worker);
        Case { count: 1 << 20, ..Case::new(Collective::AllReduce) }.run(&rank);
        let copy = fs::File::open(shared_file(std::process::id())).unwrap();
        assert!(copy.metadata().unwrap().blocks() > 0);
        rank.destroy();
        worker.barrier();
        assert_eq!(copy.metadata().unwrap().blocks(), 0);
    });
}

#[test]
fn preloading_starts_no_thread_opens_no_file_and_keeps_the_exit_status() {
    let report = "grep -c liboxccl /proc/$$/maps; ls /proc/$$/task | wc -l; ls /proc/$$/fd; exit 7";
    let lines = |command: &mut Command| {
        let output = command.args(["sh", "-c", report]).output().unwrap();
        assert_eq!(output.status.code(), Some(7));
        String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect::<Vec<_>>()
    };
    let plain = lines(&mut Command::new("env"));
    let preloaded = lines(Command::new(built("oxccl")).args(["run", "--"]));
    assert!(plain[0] == "0" && preloaded[0] != "0", "{preloaded:?}");
    assert_eq!(plain[1..], preloaded[1..]);
}

#[test]
fn the_library_outlasts_dlclose_while_its_thread_runs() {
    job(1).launch(|_| {
        // SAFETY: the signature is the header's.
        unsafe {
            let library = libloading::Library::new(built("liboxccl.so")).unwrap();
            let make_id = library.get::<extern "C" fn(*mut UniqueId) -> Code>("ncclGetUniqueId");
            assert_eq!(make_id.unwrap()(&mut UniqueId([0; 128])), SUCCESS);
            library.close().unwrap();
        }
        assert!(fs::read_to_string("/proc/self/maps").unwrap().contains("liboxccl.so"));
        // The library's handlers for a fork are still there to be called.
        assert_eq!(wait_for(fork(|| ())), 0);
    });
}

#[test]
fn a_thread_with_a_small_stack_loads_a_plan_and_makes_every_call() {
    let plan = repository().join("examples/plans/allreduce_ring_4.xml");
    job(4).hosts(&[3, 1]).env("MSCCL_XML_FILES", plan).env("NCCL_DEBUG", "TRACE").launch(
        |worker| {
            let (id, index) = (worker.unique_id(), worker.index);
            nccl();
            let work = move || {
                let (mut comm, device) = (null_mut(), Device::open(Executor::Host, index, 4));
                ok!(ncclCommInitRank(&mut comm, 4, id, index as i32));
                let rank = Rank { index, ranks: 4, comm, device };
                for collective in Collective::STANDARD {
                    Case { op: Op::Avg, count: 50_001, ..Case::new(collective) }.run(&rank);
                }
                crate::transfers::random_exchange(
                    &rank,
                    &mut crate::properties::seeded(51),
                    100_000,
                );
                rank.destroy();
            };
            // What musl gives a thread.
            thread::Builder::new().stack_size(128 << 10).spawn(work).unwrap().join().unwrap();
        },
    );
}

on_both_executors! {
    fn a_forked_child_cannot_use_its_copy_and_harms_nobody_by_aborting_it(executor) {
        Job::new(executor, 2).deadline(Duration::from_secs(60)).run(|rank| {
            let call = Case::new(Collective::AllReduce).prepare(rank);
            let child = fork(|| {
                assert_failure(call.try_issue(), INVALID_USAGE, &["fork"]);
                ok!(ncclCommAbort(rank.comm));
            });
            assert_eq!(wait_for(child), 0);
            call.run();
        });
    }

    fn a_program_may_exit_while_another_thread_is_in_a_call(executor) {
        crate::failures::job(executor, &[2, 1]).launch(|worker| {
            let rank = Rank::join(worker);
            Case::new(Collective::AllReduce).run(&rank);
            let buffer = Buffer::new(&rank.device, &[0]);
            if worker.index == 0 {
                thread::spawn(|| {
                    thread::sleep(Duration::from_millis(100));
                    std::process::exit(0)
                });
            }
            let peer = i32::from(worker.index == 0);
            call!(ncclRecv(buffer.at(0), 1, Type::U8 as i32, peer, rank.comm, rank.device.stream));
            // The driver refuses calls once the exit has begun, so the harness cannot wait.
            if worker.index == 0 {
                loop {
                    call!(ncclCommGetAsyncError(rank.comm, &mut 0));
                    thread::sleep(Duration::from_millis(1));
                }
            }
            assert_failure(rank.await_failure(), REMOTE_ERROR, &["rank 0 exited"]);
        });
    }
}
