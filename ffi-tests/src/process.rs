//! Running a command under a deadline.

use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

pub(crate) const POLL: Duration = Duration::from_millis(2);
/// If the tests are built for another processor, this names the program that runs them.
pub(crate) const EMULATOR: &str = "OXCCL_TEST_EMULATOR";

/// A command for a program that was built for the same processor as the tests.
pub(crate) fn command_for(program: &Path) -> Command {
    let Some(emulator) = std::env::var_os(EMULATOR) else { return Command::new(program) };
    let mut command = Command::new(emulator);
    command.arg(program);
    command
}

/// Runs `command`, which must succeed within `deadline`, and returns all that it printed.
///
/// It inherits none of the library's settings, and none of its descendants outlives this call.
#[track_caller]
pub fn run_to_success(command: &mut Command, deadline: Duration) -> String {
    for (name, _) in std::env::vars_os() {
        let text = name.to_string_lossy();
        let is_setting = ["NCCL_", "MSCCL_", "OXCCL_"].iter().any(|&start| text.starts_with(start));
        let is_given = command.get_envs().any(|(given, _)| given == name);
        if is_setting && !is_given && !text.starts_with("OXCCL_TEST_") {
            command.env_remove(name);
        }
    }
    let mut log = tempfile::tempfile().unwrap();
    if command.get_envs().all(|(name, value)| name != "NCCL_SOCKET_IFNAME" || value.is_none()) {
        command.env("NCCL_SOCKET_IFNAME", "lo");
    }
    command.process_group(0).stdin(Stdio::null());
    command.stdout(log.try_clone().unwrap()).stderr(log.try_clone().unwrap());
    let mut child = command.spawn().unwrap_or_else(|cause| panic!("{command:?}: {cause}"));

    let started = Instant::now();
    while !has_exited(child.id()) && started.elapsed() < deadline {
        std::thread::sleep((started.elapsed() / 32).clamp(POLL, 10 * POLL));
    }
    let in_time = has_exited(child.id());
    // SAFETY: this only signals the child's group, whose id is ours until the child is reaped.
    unsafe { libc::killpg(child.id() as i32, libc::SIGKILL) };
    let status = child.wait().unwrap();

    let mut output = Vec::new();
    log.rewind().and_then(|()| log.read_to_end(&mut output)).unwrap();
    let output = String::from_utf8_lossy(&output).into_owned();
    assert!(in_time, "{command:?} did not end within {deadline:?}:\n{output}");
    assert!(status.success(), "{command:?} ended with {status}:\n{output}");
    output
}

/// Unlike `Child::try_wait`, this leaves the child unreaped.
fn has_exited(child: u32) -> bool {
    let flags = libc::WEXITED | libc::WNOHANG | libc::WNOWAIT;
    // SAFETY: `info` is plain data, which `waitid` fills in if the child has exited.
    unsafe {
        let mut info: libc::siginfo_t = std::mem::zeroed();
        libc::waitid(libc::P_PID, child, &mut info, flags) == 0 && info.si_pid() != 0
    }
}
