//! Starting ranks.
//!
//! A test starts its own executable again, under `gpusim` if need be, to run only that test. There
//! it passes over the test's other jobs and becomes the *leader* of this one, which runs the ranks
//! as threads or starts itself once more for each. So the code that leads up to a job runs in all
//! of these processes, and should be cheap and have no effects.

use std::cell::Cell;
use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::{self, Command};
use std::time::Duration;
use std::{env, fs, thread};

use tempfile::TempDir;

use crate::api::{self, UniqueId};
use crate::namespaces::{self, Namespaces, Networks};
use crate::process::{POLL, command_for};
use crate::{Containers, Device, Rank, built, cuda_toolkit, run_to_success, skip};

/// Which of the test's jobs this process belongs to.
const JOB: &str = "OXCCL_TEST_JOB";
const RANK: &str = "OXCCL_TEST_RANK";
/// The user sets this to run the CUDA tests on the machine's own GPUs.
const HARDWARE: &str = "OXCCL_TEST_HARDWARE";
/// The leader makes this file, to tell a job that succeeded from one that was never reached.
const FINISHED: &str = "finished";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Executor {
    Host,
    Cuda,
}

impl Executor {
    /// Whether this executor's tests can run. If not, this test is skipped.
    pub fn is_available(self) -> bool {
        let available = self == Self::Host || cuda_toolkit().is_some();
        if !available {
            skip("without nvcc the library has no kernels");
        }
        available
    }

    /// Gives `host` or `cuda`, for sizes that the simulator has no time for.
    pub fn choose<T>(self, host: T, cuda: T) -> T {
        if self == Self::Host { host } else { cuda }
    }

    /// A command that runs `program` with this executor. `simulator` are arguments for `gpusim`.
    pub fn command(self, simulator: &[String], program: &Path) -> Command {
        let mut command = command_for(program);
        if self == Self::Cuda && env::var_os(HARDWARE).is_none() {
            command = Command::new(built("gpusim"));
            command.args(simulator).arg("--").arg(program);
        }
        command.env("OXCCL_DEVICE", self.choose("host", "cuda"));
        command
    }
}

/// Ranks to start: by default each a process with a GPU of its own, in a fresh working folder.
#[derive(Clone, Debug)]
pub struct Job {
    executor: Executor,
    ranks: usize,
    gpus: usize,
    as_threads: bool,
    hides_gpus: bool,
    /// The host of each rank, if there are several.
    hosts: Vec<usize>,
    /// The rank that is to die.
    victim: Option<usize>,
    in_namespaces: bool,
    networks: Option<Networks>,
    containers: Containers,
    deadline: Duration,
    simulator: Vec<String>,
    environment: Vec<(String, OsString)>,
    files: Vec<(String, String)>,
}

/// What a job left behind.
pub struct Outcome {
    /// Standard output and standard error of all ranks.
    pub output: String,
    pub folder: TempDir,
}

impl Job {
    pub fn new(executor: Executor, ranks: usize) -> Self {
        Self {
            executor,
            ranks,
            gpus: ranks,
            as_threads: false,
            hides_gpus: false,
            hosts: Vec::new(),
            victim: None,
            in_namespaces: false,
            networks: None,
            containers: Containers::default(),
            deadline: Duration::from_secs(executor.choose(120, 300)),
            simulator: Vec::new(),
            environment: Vec::new(),
            files: Vec::new(),
        }
    }

    /// Whether this process belongs to a job, and so must skip what leads up to it with effects.
    pub fn is_inside() -> bool {
        env::var_os(JOB).is_some()
    }

    pub fn threads(self, as_threads: bool) -> Self {
        Self { as_threads, ..self }
    }

    /// Rank `r` gets GPU `r % gpus`.
    pub fn gpus(self, gpus: usize) -> Self {
        Self { gpus, ..self }
    }

    /// Each process sees only its own GPU, as under Slurm.
    pub fn hide_other_gpus(self) -> Self {
        Self { hides_gpus: true, ..self }
    }

    /// Gives the first `counts[0]` ranks one `NCCL_HOSTID`, the next `counts[1]` another, and so on.
    pub fn hosts(self, counts: &[usize]) -> Self {
        let hosts = counts.iter().enumerate().flat_map(|(host, &count)| vec![host; count]);
        self.hosts_by_rank(&hosts.collect::<Vec<_>>())
    }

    /// Puts rank `r` on host `hosts[r]`. The ranks must be processes.
    pub fn hosts_by_rank(self, hosts: &[usize]) -> Self {
        assert_eq!(hosts.len(), self.ranks, "every rank needs one host");
        Self { hosts: hosts.to_vec(), ..self }
    }

    /// Expects this rank, and no other, to end with [`Worker::die`]. The ranks must be processes.
    pub fn losing(self, rank: usize) -> Self {
        Self { victim: Some(rank), ..self }
    }

    /// Makes each of two hosts a network namespace.
    pub fn in_namespaces(self) -> Self {
        Self { in_namespaces: true, ..self }
    }

    /// Makes each host a network namespace, with these networks between them.
    pub fn on_networks(self, networks: &Networks) -> Self {
        Self { networks: Some(networks.clone()), ..self.in_namespaces() }
    }

    /// As [`Job::on_networks`], and tells the library of their speeds through `OXCCL_FABRIC`.
    pub fn on_fabric(self, networks: &Networks) -> Self {
        let job = self.on_networks(networks).file("fabric.json", networks.fabric_file());
        job.env("OXCCL_FABRIC", "fabric.json")
    }

    /// Starts each rank in namespaces of its own. The ranks must be processes.
    pub fn in_containers(self, containers: Containers) -> Self {
        Self { containers, ..self }
    }

    pub fn deadline(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    /// Adds arguments for `gpusim`.
    pub fn simulator(mut self, arguments: &[&str]) -> Self {
        self.simulator.extend(arguments.iter().map(|&argument| argument.to_owned()));
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.environment.push((name.to_owned(), value.as_ref().to_owned()));
        self
    }

    /// Puts a file in the working folder.
    pub fn file(mut self, path: &str, contents: impl Into<String>) -> Self {
        self.files.push((path.to_owned(), contents.into()));
        self
    }

    /// As [`Job::file`], for contents that are costly to make: the ranks do not make them again.
    pub fn file_with(self, path: &str, contents: impl FnOnce() -> String) -> Self {
        if Self::is_inside() { self } else { self.file(path, contents()) }
    }

    /// Runs `body` on each rank of a new communicator, as [`Job::launch`] does.
    #[track_caller]
    pub fn run(&self, body: impl Fn(&Rank) + Sync) -> Option<Outcome> {
        self.launch(|worker| {
            let rank = Rank::join(worker);
            body(&rank);
            rank.destroy();
        })
    }

    /// Runs `body` once for each rank, and fails the test if one panics or the deadline passes.
    ///
    /// Gives no outcome if the job is skipped, or in a process that belongs to a later job.
    #[track_caller]
    pub fn launch(&self, body: impl Fn(&Worker) + Sync) -> Option<Outcome> {
        thread_local!(static JOBS_SO_FAR: Cell<usize> = const { Cell::new(0) });
        let number = JOBS_SO_FAR.replace(JOBS_SO_FAR.get() + 1).to_string();
        match env::var(JOB) {
            Ok(ours) if ours == number => self.take_part(&body),
            Err(_) if self.in_namespaces && !namespaces::are_available() => None,
            Err(_) if self.containers.are_wanted() && !self.containers.are_available() => None,
            Err(_) if self.executor.is_available() => Some(self.supervise(&number)),
            _ => None,
        }
    }

    #[track_caller]
    fn supervise(&self, number: &str) -> Outcome {
        assert!(self.hosts.is_empty() || !self.as_threads, "threads share their host");
        assert!(!self.containers.are_wanted() || !self.as_threads, "threads share their container");
        let folder = TempDir::new().unwrap();
        for (path, contents) in &self.files {
            let path = folder.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        }
        let simulator =
            [&["--gpus".to_owned(), self.gpus.to_string()], &self.simulator[..]].concat();
        let mut command = self.executor.command(&simulator, &env::current_exe().unwrap());
        if self.in_namespaces {
            command = Namespaces::allow(&command);
        } else if self.containers.are_wanted() {
            command = Containers::allow(&command);
        }
        command.args([thread::current().name().unwrap(), "--exact", "--nocapture", "--quiet"]);
        command.arg("--include-ignored");
        command.envs(self.environment.iter().cloned()).env(JOB, number).current_dir(&folder);
        let output = run_to_success(&mut command, self.deadline);
        assert!(folder.path().join(FINISHED).exists(), "job {number} did not run:\n{output}");
        Outcome { output, folder }
    }

    fn take_part(&self, body: &(impl Fn(&Worker) + Sync)) -> ! {
        // SAFETY: this only sets a timer, which ends this process should its supervisor be killed.
        unsafe { libc::alarm(self.deadline.as_secs() as u32 + 5) };
        // Unwinding could wait for the other ranks.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            // SAFETY: `_exit` takes no pointer, and ends the process.
            unsafe { libc::_exit(101) }
        }));

        let work = |index| {
            let device = Device::open(self.executor, index, self.ranks);
            body(&Worker { index, ranks: self.ranks, device, rounds: Cell::new(0) });
        };
        if let Ok(index) = env::var(RANK) {
            let index = index.parse().unwrap();
            self.containers.set_up(index);
            work(index);
            process::exit(0);
        }
        let namespaces = &self.in_namespaces.then(|| Namespaces::create(self.networks.as_ref()));
        thread::scope(|scope| {
            for index in 0..self.ranks {
                scope.spawn(move || {
                    if self.as_threads {
                        work(index)
                    } else {
                        self.run_process(index, namespaces.as_ref())
                    }
                });
            }
        });
        fs::write(FINISHED, "").unwrap();
        process::exit(0);
    }

    fn run_process(&self, index: usize, namespaces: Option<&Namespaces>) {
        let mut command = command_for(&env::current_exe().unwrap());
        if self.containers.are_wanted() {
            command = self.containers.wrap(index, &command);
        }
        if self.hides_gpus {
            command.env("CUDA_VISIBLE_DEVICES", (index % self.gpus).to_string());
        }
        if let Some(host) = self.hosts.get(index) {
            command.env("NCCL_HOSTID", format!("host{host}"));
            namespaces.inspect(|namespaces| namespaces.enter(*host, &mut command));
        }
        let status =
            command.args(env::args_os().skip(1)).env(RANK, index.to_string()).status().unwrap();
        let was_killed = self.containers.was_killed(status);
        let is_expected = if self.victim == Some(index) { was_killed } else { status.success() };
        assert!(is_expected, "rank {index} ended with {status}");
    }
}

/// A process or thread of a job, which becomes a rank when it joins a communicator.
pub struct Worker {
    pub index: usize,
    pub ranks: usize,
    pub device: Device,
    rounds: Cell<usize>,
}

impl Worker {
    /// Gives every rank's `contribution`, once all have made one. It goes through files.
    pub fn exchange(&self, contribution: &[u8]) -> Vec<Vec<u8>> {
        let round = self.rounds.replace(self.rounds.get() + 1);
        let path = |index| format!("exchange-{round}-{index}");
        let draft = path(self.index) + "-draft";
        fs::write(&draft, contribution).and_then(|()| fs::rename(draft, path(self.index))).unwrap();
        let await_file = |index| loop {
            match fs::read(path(index)) {
                Ok(contents) => break contents,
                Err(_) => thread::sleep(POLL),
            }
        };
        (0..self.ranks).map(await_file).collect()
    }

    /// Kills this process.
    pub fn die() -> ! {
        // SAFETY: `raise` only signals this process.
        unsafe { libc::raise(libc::SIGKILL) };
        unreachable!("SIGKILL ends a process")
    }

    pub fn barrier(&self) {
        self.exchange(&[]);
    }

    /// A new id, made by rank 0.
    pub fn unique_id(&self) -> UniqueId {
        let ours = if self.index == 0 { api::unique_id().0.to_vec() } else { Vec::new() };
        UniqueId(self.exchange(&ours).swap_remove(0).try_into().unwrap())
    }
}
