//! The launcher: runs a command with the simulator's shared object in place of NVIDIA's libraries.

use std::ffi::{OsStr, OsString};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, ExitCode, ExitStatus};
use std::sync::atomic::{AtomicI32, Ordering};
use std::{env, fs, io};

use clap::Parser;
use gpusim::{Machine, Session};

const SHARED_OBJECT: &str = "libgpusim.so";
const LIBRARY_NAMES: [&str; 5] =
    ["libcuda.so.1", "libcuda.so", "libcudart.so.13", "libnvidia-ml.so.1", "libnvidia-ml.so"];

/// Runs a command and its children on simulated GPUs
#[derive(Parser)]
#[command(version)]
struct Options {
    #[command(flatten)]
    machine: Machine,

    /// The command and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
}

fn main() -> ExitCode {
    // The same statuses as `env` and `timeout`.
    ExitCode::from(run(&Options::parse()).unwrap_or_else(|error| {
        eprintln!("gpusim: {error}");
        125
    }))
}

fn run(options: &Options) -> io::Result<u8> {
    if !gpusim_ptx::host_is_supported() {
        return Err(io::Error::other("this CPU lacks AVX2, FMA or BMI2"));
    }
    let shared_object = env::current_exe()?.with_file_name(SHARED_OBJECT);
    if !shared_object.exists() {
        return Err(io::Error::other(format!("{} is missing", shared_object.display())));
    }
    let folder = tempfile::Builder::new().prefix("gpusim-").tempdir()?;
    if folder.path().to_string_lossy().contains([' ', ':']) {
        return Err(io::Error::other("the loader cannot use a TMPDIR with a space or a colon"));
    }
    Session::create(folder.path(), &options.machine)?;
    for name in LIBRARY_NAMES {
        std::os::unix::fs::symlink(&shared_object, folder.path().join(name))?;
    }

    // Preloading also overrides a runtime that the program finds through its own search path.
    let preload = joined(
        env::var_os("LD_PRELOAD").as_deref(),
        Some(folder.path().join(LIBRARY_NAMES[0]).as_os_str()),
    );
    let search_path =
        joined(Some(folder.path().as_os_str()), env::var_os("LD_LIBRARY_PATH").as_deref());
    let mut command = Command::new(&options.command[0]);
    command.args(&options.command[1..]).env(Session::VARIABLE, folder.path());
    match supervise(command.env("LD_PRELOAD", preload).env("LD_LIBRARY_PATH", search_path)) {
        Ok(status) => {
            Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
        }
        Err(error) => {
            eprintln!("gpusim: cannot run {}: {error}", Path::new(&options.command[0]).display());
            Ok(if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 })
        }
    }
}

fn joined(first: Option<&OsStr>, second: Option<&OsStr>) -> OsString {
    [first, second]
        .into_iter()
        .flatten()
        .filter(|list| !list.is_empty())
        .collect::<Vec<_>>()
        .join(OsStr::new(":"))
}

/// The command's process id, or zero. It publishes nothing else, so accesses are relaxed.
static CHILD: AtomicI32 = AtomicI32::new(0);

extern "C" fn forward(signal: i32) {
    let child = CHILD.load(Ordering::Relaxed);
    if child != 0 {
        // SAFETY: `kill` has no preconditions, and may be called in a signal handler.
        unsafe { libc::kill(child, signal) };
    }
}

/// Runs the command, passing signals on to it, and then ends the processes that it left running.
fn supervise(command: &mut Command) -> io::Result<ExitStatus> {
    // SAFETY: `prctl` with these options has no preconditions, and may be called after a fork.
    unsafe {
        libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1_usize);
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as usize);
            Ok(())
        });
    }
    let child = command.spawn()?.id() as i32;
    CHILD.store(child, Ordering::Relaxed);
    for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM] {
        // SAFETY: the handler is async-signal-safe.
        unsafe { libc::signal(signal, forward as *const () as usize) };
    }
    let status = loop {
        let (ended, status) = reap()?;
        if ended == child {
            break status;
        }
    };
    CHILD.store(0, Ordering::Relaxed);
    // Orphans become our children, and theirs do in turn as they die.
    while let Some(orphan) = any_child() {
        // SAFETY: `kill` has no preconditions. The id is not reused until we reap it.
        unsafe { libc::kill(orphan, libc::SIGKILL) };
        reap()?;
    }
    Ok(status)
}

fn reap() -> io::Result<(i32, ExitStatus)> {
    let mut status = 0;
    // SAFETY: `status` is valid for writing.
    match unsafe { libc::wait(&mut status) } {
        -1 => Err(io::Error::last_os_error()),
        ended => Ok((ended, ExitStatus::from_raw(status))),
    }
}

fn any_child() -> Option<i32> {
    let parent = std::process::id().to_string();
    fs::read_dir("/proc").ok()?.flatten().find_map(|entry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        (stat.rsplit_once(')')?.1.split_whitespace().nth(1)? == parent).then_some(id)
    })
}
