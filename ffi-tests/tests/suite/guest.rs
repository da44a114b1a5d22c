//! The library inside someone else's process: its limits, its exit, its forks and its watchdog.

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

fn limit(resource: libc::__rlimit_resource_t, value: u64) {
    let limit = libc::rlimit { rlim_cur: value, rlim_max: value };
    // SAFETY: the pointer is to a local.
    assert_eq!(unsafe { libc::setrlimit(resource, &limit) }, 0);
}

fn init_all(comms: &mut [Comm]) -> Code {
    call!(ncclCommInitAll(comms.as_mut_ptr(), comms.len() as i32, null()))
}

fn receive_byte(byte: &mut u8, peer: i32, comm: Comm) -> Code {
    call!(ncclRecv(byte, 1, Type::U8 as i32, peer, comm, null_mut()))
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
    let outcome = job(1).launch(|seat| {
        let rank = Rank::join(seat);
        group(|| ());
        // Relaxed: as above.
        COMM.store(rank.comm, Ordering::Relaxed);
        // SAFETY: registers a plain function.
        unsafe { libc::atexit(destroy_in_a_group) };
    });
    assert!(outcome.is_none_or(|outcome| outcome.folder.path().join("destroyed").exists()));
}

#[test]
fn a_file_size_limit_is_an_error_on_all_ranks_and_not_a_signal() {
    job(2).launch(|seat| {
        let rank = Rank::join(seat);
        if seat.index == 0 {
            limit(libc::RLIMIT_FSIZE, 100_000);
            assert_failure(receive_byte(&mut 0, 1, rank.comm), SYSTEM_ERROR, &["ulimit -f"]);
        } else {
            assert_failure(receive_byte(&mut 0, 0, rank.comm), REMOTE_ERROR, &["rank 0"]);
        }
    });
}

#[test]
fn init_of_many_ranks_ends_when_one_runs_out_of_descriptors() {
    job(1).launch(|_| {
        nccl();
        limit(libc::RLIMIT_NOFILE, 32);
        assert_failure(init_all(&mut [null_mut(); 40]), SYSTEM_ERROR, &["open files"]);
    });
}

#[test]
fn closed_standard_streams_stay_closed() {
    job(2).launch(|seat| {
        let id = seat.unique_id();
        // SAFETY: nothing in a rank reads its standard input.
        let is_open = || unsafe { libc::fcntl(0, libc::F_GETFD) } != -1;
        // SAFETY: as above.
        unsafe { libc::close(0) };
        let mut comm = null_mut();
        ok!(ncclCommInitRank(&mut comm, 2, id, seat.index as i32));
        assert!(!is_open());
        Case::new(Collective::AllReduce).run(&Rank::at(seat, comm));
    });
}

#[test]
fn a_copy_of_the_descriptor_such_as_a_fork_holds_keeps_no_memory() {
    use std::os::unix::fs::MetadataExt;
    job(2).launch(|seat| {
        let rank = Rank::join(seat);
        Case { count: 1 << 20, ..Case::new(Collective::AllReduce) }.run(&rank);
        let mut paths = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
        let is_ours = |path: &std::path::PathBuf| {
            fs::read_link(path).is_ok_and(|to| to.to_string_lossy().contains("memfd:oxccl"))
        };
        let copy = fs::File::open(paths.find(is_ours).unwrap()).unwrap();
        assert!(copy.metadata().unwrap().blocks() > 0);
        rank.destroy();
        seat.barrier();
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

on_both_executors! {
    fn a_forked_child_that_aborts_its_copy_harms_nobody(executor) {
        Job::new(executor, 2).deadline(Duration::from_secs(60)).run(|rank| {
            let mut status = -1;
            // SAFETY: the child makes one call and ends, and the parent waits for that child.
            unsafe {
                match libc::fork() {
                    0 => libc::_exit((nccl().ncclCommAbort)(rank.comm)),
                    child => libc::waitpid(child, &mut status, 0),
                };
            }
            assert_eq!(status, 0);
            Case::new(Collective::AllReduce).run(rank);
        });
    }
}
