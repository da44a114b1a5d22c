//! `NCCL_DEBUG` and `NCCL_DEBUG_FILE`.

use std::fs;

use oxccl_ffi_tests::*;

fn work_and_fail(rank: &Rank) {
    Case::new(Collective::AllReduce).run(rank);
    let code = call!(ncclBcast(
        std::ptr::null_mut(),
        0,
        Type::U8 as i32,
        77,
        rank.comm,
        rank.device.stream
    ));
    assert_eq!(code, api::INVALID_ARGUMENT);
}

/// Whether the log has information, and whether it has the warning about the failed call.
fn contents(log: &str) -> (bool, bool) {
    let warns = |line: &str| line.contains("oxccl WARN") && line.contains("77");
    (log.contains("oxccl INFO"), log.lines().any(warns))
}

#[test]
fn the_level_decides_what_is_printed() {
    for (level, expected) in [("", (false, false)), ("WARN", (false, true)), ("info", (true, true))]
    {
        if let Some(outcome) =
            Job::new(Executor::Host, 2).env("NCCL_DEBUG", level).run(work_and_fail)
        {
            assert_eq!(contents(&outcome.output), expected, "{level}:\n{}", outcome.output);
        }
    }
}

#[test]
fn each_process_can_have_a_file() {
    let job =
        Job::new(Executor::Host, 2).env("NCCL_DEBUG", "INFO").env("NCCL_DEBUG_FILE", "log.%h.%p");
    let outcome = job.run(|rank| {
        work_and_fail(rank);
        let host = fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        let log =
            fs::read_to_string(format!("log.{}.{}", host.trim(), std::process::id())).unwrap();
        assert_eq!(contents(&log), (true, true), "{log}");
    });
    assert_eq!(contents(&outcome.unwrap().output), (false, false));
}

#[test]
fn a_file_that_cannot_be_opened_stops_nothing() {
    let job =
        Job::new(Executor::Host, 1).env("NCCL_DEBUG", "WARN").env("NCCL_DEBUG_FILE", "absent/log");
    let output = job.run(work_and_fail).unwrap().output;
    assert!(output.contains("absent/log") && contents(&output).1, "{output}");
}

#[test]
fn a_reset_reads_the_settings_again() {
    let outcome = Job::new(Executor::Host, 1).run(|rank| {
        work_and_fail(rank);
        // SAFETY: the library's threads read the environment only within calls.
        unsafe { std::env::set_var("NCCL_DEBUG", "WARN") };
        call!(ncclResetDebugInit());
        work_and_fail(rank);
    });
    assert_eq!(outcome.unwrap().output.matches("oxccl WARN").count(), 1);
}
