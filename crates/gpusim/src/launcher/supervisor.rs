//! Runs a command, passes signals on to it, and ends the processes that it leaves running.

use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::{fs, io, mem, ptr};

pub struct Supervisor {
    awaited: libc::sigset_t,
    original_mask: libc::sigset_t,
}

impl Supervisor {
    /// From here on, the usual signals wait for [`Self::run`] instead of ending this process.
    pub fn new() -> Self {
        // SAFETY: the sets are plain data, and are initialised by these calls before they are used.
        unsafe {
            let (mut awaited, mut original_mask) = mem::zeroed();
            libc::sigemptyset(&mut awaited);
            for signal in [libc::SIGCHLD, libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM]
            {
                libc::sigaddset(&mut awaited, signal);
            }
            libc::sigprocmask(libc::SIG_BLOCK, &awaited, &mut original_mask);
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1_usize);
            Self { awaited, original_mask }
        }
    }

    pub fn run(&self, command: &mut Command) -> io::Result<ExitStatus> {
        let mask = self.original_mask;
        // SAFETY: both calls may be made between a fork and an exec.
        unsafe {
            command.pre_exec(move || {
                libc::sigprocmask(libc::SIG_SETMASK, &mask, ptr::null_mut());
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as usize);
                Ok(())
            });
        }
        let child = command.spawn()?.id() as i32;
        let status = loop {
            match reap(libc::WNOHANG) {
                Some((ended, status)) if ended == child => break status,
                Some(_) => {}
                None => self.next_signal().into_iter().for_each(|signal| send(child, signal)),
            }
        };
        // Orphans become our children, and theirs do in turn as they die.
        while let Some(orphan) = any_child() {
            send(orphan, libc::SIGKILL);
            reap(0);
        }
        Ok(status)
    }

    /// Waits for a signal, and returns it if it should be passed on. One from the terminal should not: it
    /// went to the whole process group.
    fn next_signal(&self) -> Option<i32> {
        // SAFETY: `info` is plain data, and valid for writing.
        unsafe {
            let mut info = mem::zeroed();
            let signal = libc::sigwaitinfo(&self.awaited, &mut info);
            (signal > 0 && signal != libc::SIGCHLD && info.si_code != libc::SI_KERNEL)
                .then_some(signal)
        }
    }
}

fn send(child: i32, signal: i32) {
    // SAFETY: `kill` has no preconditions. A child's id is not reused until we reap it.
    unsafe { libc::kill(child, signal) };
}

fn reap(options: i32) -> Option<(i32, ExitStatus)> {
    let mut status = 0;
    // SAFETY: `status` is valid for writing.
    let ended = unsafe { libc::waitpid(-1, &mut status, options) };
    (ended > 0).then(|| (ended, ExitStatus::from_raw(status)))
}

fn any_child() -> Option<i32> {
    let parent = std::process::id().to_string();
    fs::read_dir("/proc").ok()?.flatten().find_map(|entry| {
        let id = entry.file_name().to_str()?.parse().ok()?;
        let stat = fs::read_to_string(entry.path().join("stat")).ok()?;
        (stat.rsplit_once(')')?.1.split_whitespace().nth(1)? == parent).then_some(id)
    })
}
