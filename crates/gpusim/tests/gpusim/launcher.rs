use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Stdio;
use std::time::{Duration, Instant};

use crate::setup::{finish, gpusim};

#[test]
fn returns_the_status_of_the_command() {
    finish(gpusim("--gpus 2").args(["sh", "-c", "exit 7"]), 7);
    finish(gpusim("").args(["sh", "-c", "kill -USR1 $$"]), 128 + libc::SIGUSR1);
    assert!(
        finish(gpusim("").arg("/no/such/program"), 127).1.contains("cannot run /no/such/program")
    );
}

#[test]
fn refuses_impossible_machines() {
    for options in ["--gpus 65", "--sms 0", "--compute-capability 90", "--links ethernet"] {
        assert!(finish(gpusim(options).arg("true"), 2).1.contains("invalid value"), "{options}");
    }
}

#[test]
fn keeps_the_loader_settings() {
    let mut command = gpusim("");
    command
        .args(["printenv", "LD_PRELOAD", "LD_LIBRARY_PATH"])
        .env("LD_PRELOAD", "libm.so.6")
        .env("LD_LIBRARY_PATH", "/theirs");
    let (printed, complaints) = finish(&mut command, 0);
    assert!(printed.starts_with("libm.so.6:/") && printed.ends_with(":/theirs\n"), "{printed}");
    assert_eq!(complaints, "");
}

#[test]
fn leaves_no_file_and_no_process_when_it_is_terminated() {
    let script = "sleep 100 & echo $! $GPUSIM_SESSION; wait";
    let mut launcher =
        gpusim("").args(["sh", "-c", script]).stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(launcher.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let (orphan, session) = line.split_once(' ').unwrap();
    let leftovers = [Path::new("/proc").join(orphan), session.into()];
    assert!(leftovers.iter().all(|path| path.exists()));
    // SAFETY: `kill` has no preconditions, and the process is our child.
    unsafe { libc::kill(launcher.id() as i32, libc::SIGTERM) };
    assert_eq!(launcher.wait().unwrap().code(), Some(128 + libc::SIGTERM));
    assert!(!leftovers.iter().any(|path| path.exists()));
}

#[test]
fn leaves_no_file_when_it_is_killed() {
    let script = "echo $GPUSIM_SESSION; exec sleep 100";
    let mut launcher =
        gpusim("").args(["sh", "-c", script]).stdout(Stdio::piped()).spawn().unwrap();
    let mut lines = BufReader::new(launcher.stdout.take().unwrap()).lines();
    let session = lines.next().unwrap().unwrap();
    launcher.kill().unwrap();
    launcher.wait().unwrap();
    assert!(lines.next().is_none());
    let deadline = Instant::now() + Duration::from_secs(30);
    while Path::new(&session).exists() {
        assert!(Instant::now() < deadline, "{session} is still there");
        std::thread::sleep(Duration::from_millis(5));
    }
}
