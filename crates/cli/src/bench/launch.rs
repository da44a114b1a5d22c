//! Where ranks come from: started here, or by a job launcher.

use std::os::unix::process::parent_id;
use std::process::{Child, Command, ExitCode};
use std::{env, io};

use rustix::process::{Signal, set_parent_process_death_signal};

use super::Result;
use crate::Outcome;

/// The variables through which a launcher describes a job.
struct Launcher {
    rank: &'static str,
    ranks: &'static str,
    /// How many of the ranks are on this host.
    local_ranks: &'static str,
    /// Together they tell this job from others.
    job: &'static [&'static str],
}

/// Innermost first: torchrun and mpirun are often themselves started by Slurm.
const LAUNCHERS: [Launcher; 4] = [
    Launcher {
        rank: "RANK",
        ranks: "WORLD_SIZE",
        local_ranks: "LOCAL_WORLD_SIZE",
        job: &["MASTER_PORT"],
    },
    Launcher {
        rank: "OMPI_COMM_WORLD_RANK",
        ranks: "OMPI_COMM_WORLD_SIZE",
        local_ranks: "OMPI_COMM_WORLD_LOCAL_SIZE",
        job: &["PMIX_NAMESPACE"],
    },
    // The mpirun of MPICH and Intel MPI.
    Launcher { rank: "PMI_RANK", ranks: "PMI_SIZE", local_ranks: "MPI_LOCALNRANKS", job: &[] },
    Launcher {
        rank: "SLURM_PROCID",
        ranks: "SLURM_STEP_NUM_TASKS",
        local_ranks: "SLURM_STEP_TASKS_PER_NODE",
        job: &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    },
];

/// A process's place in a job.
#[derive(Debug, PartialEq, Eq)]
pub struct Seat {
    pub rank: u32,
    pub ranks: u32,
    /// The same for all ranks of the job, and for no other job on this host.
    pub job: String,
}

impl Seat {
    pub fn started_by_us(rank: u32, ranks: u32) -> Result<Self> {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        Ok(Self { rank, ranks, job: siblings() })
    }

    pub fn from_launcher() -> Result<Option<Self>> {
        Self::from_variables(|name| env::var(name).ok())
    }

    fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>> {
        let is_present = |launcher: &&Launcher| {
            [launcher.rank, launcher.ranks, launcher.local_ranks]
                .iter()
                .all(|name| variable(name).is_some())
        };
        let Some(launcher) = LAUNCHERS.iter().find(is_present) else { return Ok(None) };
        let number = |name| variable(name)?.parse::<u32>().ok();
        let seat = number(launcher.rank).zip(number(launcher.ranks));
        let Some((rank, ranks)) = seat.filter(|(rank, ranks)| rank < ranks) else {
            return Err(format!("{} is not a rank below {}", launcher.rank, launcher.ranks).into());
        };
        if number(launcher.local_ranks) != Some(ranks) {
            return Err("the job spans several hosts, and oxccl joins only the ranks of one".into());
        }
        let names: Vec<_> = launcher.job.iter().filter_map(|name| variable(name)).collect();
        let job = if names.is_empty() { siblings() } else { names.join(".") };
        Ok(Some(Self { rank, ranks, job }))
    }
}

/// Names the job that is made of all children of this process's parent.
fn siblings() -> String {
    format!("parent-{}", parent_id())
}

/// Runs this command once for each rank. When one fails, the others are ended.
pub fn start_ranks(ranks: u32) -> Outcome {
    let mut children = Ranks(Vec::new());
    for rank in 0..ranks {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().nth(1)).args(["--as-rank", &rank.to_string()]);
        command.args(env::args_os().skip(2));
        let child =
            command.spawn().map_err(|cause| format!("cannot start rank {rank}: {cause}"))?;
        children.0.push((rank, child));
    }
    while !children.0.is_empty() {
        let (rank, mut child) = children.next_to_exit()?;
        let status = child.wait()?;
        match status.code() {
            Some(0) => {}
            // It has said why.
            Some(_) => return Ok(ExitCode::FAILURE),
            None => return Err(format!("rank {rank} ended with {status}").into()),
        }
    }
    Ok(ExitCode::SUCCESS)
}

/// Those that have not been waited for. Dropping them ends them.
struct Ranks(Vec<(u32, Child)>);

impl Ranks {
    fn next_to_exit(&mut self) -> io::Result<(u32, Child)> {
        loop {
            // Waiting for any child would also see those that a shell's `exec` left to us.
            std::thread::sleep(std::time::Duration::from_millis(20));
            for at in 0..self.0.len() {
                if self.0[at].1.try_wait()?.is_some() {
                    return Ok(self.0.remove(at));
                }
            }
        }
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        // A child that has exited already needs neither.
        self.0.iter_mut().for_each(|(_, child)| _ = child.kill());
        self.0.iter_mut().for_each(|(_, child)| _ = child.wait());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn seat(variables: &str) -> std::result::Result<Option<Seat>, String> {
        let find = |name: &str| {
            let mut pairs = variables.split(' ').filter_map(|pair| pair.split_once('='));
            pairs.find(|pair| pair.0 == name).map(|pair| pair.1.to_owned())
        };
        Seat::from_variables(find).map_err(|error| error.to_string())
    }

    #[test]
    fn the_innermost_launcher_counts() {
        let batch = "SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_JOB_ID=7";
        assert_eq!(seat(batch), Ok(None));
        let step = format!("{batch} SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2 PMI_RANK=1 PMI_SIZE=2");
        let local = format!("{step} SLURM_STEP_TASKS_PER_NODE=2");
        assert_eq!(seat(&local), Ok(Some(Seat { rank: 1, ranks: 2, job: "7.0".into() })));
        let spread = format!("{step} SLURM_STEP_TASKS_PER_NODE=1(x2)");
        assert!(seat(&spread).unwrap_err().contains("several hosts"));

        let torch = format!("{local} WORLD_SIZE=4 LOCAL_WORLD_SIZE=4 MASTER_PORT=29500");
        let expected = Seat { rank: 3, ranks: 4, job: "29500".into() };
        assert_eq!(seat(&format!("{torch} RANK=3")), Ok(Some(expected)));
        assert!(seat(&format!("{torch} RANK=4")).unwrap_err().contains("RANK"));
    }
}
