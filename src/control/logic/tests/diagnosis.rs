//! Waits that cross communicators. Each process has one thread, unless a test says otherwise.

use super::*;
use crate::base::transfer::Direction;
use crate::control::CauseKind::{self, Cycle, Deadlock, Link, Straggler};
use crate::control::{Diagnosis, History};

/// Communicators go by their places in the list, which are also their ids, and ranks are global.
struct Job {
    simulation: Simulation,
    communicators: Vec<(Vec<u32>, Vec<u32>)>,
}

impl Job {
    fn new(communicators: &[&[u32]]) -> Self {
        let mut simulation = Simulation::joined(8, 2, 1);
        let add =
            |(id, ranks): (u64, &&[u32])| (ranks.to_vec(), simulation.add_communicator(id, ranks));
        let communicators = (0..).zip(communicators).map(add).collect();
        Self { simulation, communicators }
    }

    fn local(&self, communicator: usize, rank: u32) -> u32 {
        self.communicators[communicator].0.iter().position(|&it| it == rank).unwrap() as u32
    }

    fn place(&self, communicator: usize, rank: u32) -> u32 {
        self.communicators[communicator].1[self.local(communicator, rank) as usize]
    }

    fn history(&self, communicator: usize, rank: u32) -> &History {
        &self.simulation.processes[self.place(communicator, rank) as usize].history
    }

    fn block(&self, communicator: usize, rank: u32, thread: u64) {
        let history = self.history(communicator, rank);
        history.callers.note_sleep(thread, history.progress());
    }

    fn call(&self, communicator: usize, rank: u32, collective: Collective) {
        start_call(&self.simulation, self.place(communicator, rank), collective, 8, 0);
        self.block(communicator, rank, rank.into());
    }

    fn transfer(&self, communicator: usize, rank: u32, direction: Direction, peer: u32) {
        self.history(communicator, rank).start_transfer(direction, self.local(communicator, peer));
        self.block(communicator, rank, rank.into());
    }

    fn diagnose(&mut self, communicator: usize, rank: u32) -> Diagnosis {
        let place = self.place(communicator, rank);
        self.simulation.run_for(3 * SECOND);
        self.simulation.ask(place, Request::Status);
        self.simulation.run_for(5 * SECOND);
        Diagnosis::new(std::mem::take(&mut self.simulation.processes[place as usize].statuses))
    }

    fn cause(&mut self, communicator: usize, rank: u32) -> (CauseKind, Vec<u32>) {
        let diagnosis = self.diagnose(communicator, rank);
        let cause = diagnosis.cause(&diagnosis.statuses()[0]).unwrap();
        (cause.kind, cause.global_ranks)
    }
}

#[test]
fn both_warnings_of_a_deadlock_give_the_same_cycle() {
    let mut job = Job::new(&[&[2, 5], &[5, 2]]);
    job.call(0, 2, AllReduce);
    job.call(1, 5, AllReduce);
    job.simulation.run_for(70 * SECOND);
    let warnings: Vec<_> = job.simulation.processes.iter().flat_map(|it| &it.warnings).collect();
    let start = "nothing has finished for 60s: the root cause is a deadlock of global ranks [2, 5]: \
                 global rank 2 waits in call 1 (allreduce of 8 f32) of communicator 0000000000000000 \
                 for global rank 5, which waits in call 1 (allreduce of 8 f32) of communicator \
                 0000000000000001 for global rank 2. In communicator ";
    assert!(warnings.len() == 2 && warnings.iter().all(|it| it.starts_with(start)), "{warnings:?}");
}

#[test]
fn a_chain_of_collectives_and_transfers_leads_to_the_slow_rank_or_back_to_its_start() {
    let mut job = Job::new(&[&[0, 1, 2], &[3, 2], &[3, 4], &[4, 6], &[6, 0]]);
    [0, 1].into_iter().for_each(|rank| job.call(0, rank, AllReduce));
    job.transfer(1, 2, Receive, 3);
    job.call(2, 3, AllReduce);
    job.transfer(3, 4, Send, 6);
    assert_eq!(job.cause(0, 1), (Straggler, vec![6]));
    assert!(job.diagnose(0, 1).statuses()[0].stragglers().is_empty());

    let stopped = job.place(3, 6);
    job.simulation.set_health(stopped, Health::Stopped);
    assert!(
        job.diagnose(0, 0).report().starts_with("the root cause is global rank 6, which does not")
    );
    job.simulation.set_health(stopped, Health::Running);

    job.transfer(4, 6, Receive, 0);
    assert_eq!(job.cause(0, 1), (Deadlock, vec![0, 2, 3, 4, 6]));
}

#[test]
fn all_that_time_out_get_the_cause_even_after_its_communicator_has_failed() {
    let mut job = Job::new(&[&[0, 1, 2], &[2, 3]]);
    [0, 1].into_iter().for_each(|rank| job.call(0, rank, AllReduce));
    job.call(1, 2, AllReduce);
    for (communicator, ranks) in [(1, &[2][..]), (0, &[0, 1])] {
        for &rank in ranks {
            let error = Error::new(Code::Timeout, "late");
            job.simulation.ask(job.place(communicator, rank), Request::Investigate(error));
        }
        job.simulation.run_for(SECOND / 10);
        for &place in &job.communicators[communicator].1 {
            let process = &job.simulation.processes[place as usize];
            let (code, sentence) = process.failure().unwrap();
            assert!(
                code == Code::Timeout && sentence.contains("cause is global rank 3 ("),
                "{sentence}"
            );
            process.history.interrupt();
        }
    }
}

#[test]
fn a_rank_that_leaves_after_a_timeout_passes_its_cause_on() {
    let mut job = Job::new(&[&[0, 1], &[1, 2]]);
    job.call(0, 0, AllReduce);
    job.call(1, 1, AllReduce);
    job.simulation.ask(job.place(1, 1), Request::Investigate(Error::new(Code::Timeout, "late")));
    job.simulation.settle();
    [1, 0]
        .into_iter()
        .for_each(|it| job.simulation.ask(job.place(it, 1), Request::Leave(Manner::Exited)));
    job.simulation.run_for(SECOND);
    let (_, sentence) = job.simulation.processes[job.place(0, 0) as usize].failure().unwrap();
    let words = "needs; before that, another communicator had timed out: late: the root cause is global rank 2 (";
    assert!(sentence.starts_with("rank 1 exited") && sentence.contains(words), "{sentence}");
}

#[test]
fn a_cycle_is_no_deadlock_if_another_thread_makes_the_call() {
    let mut job = Job::new(&[&[0, 1], &[0, 1]]);
    job.block(0, 1, 99);
    job.call(0, 0, AllReduce);
    job.call(1, 1, AllReduce);
    assert_eq!(job.cause(0, 0), (Cycle, vec![0, 1]));
    assert!(job.diagnose(1, 1).report().contains("unless global rank 1 can still make"));
}

#[test]
fn a_launch_is_surely_held_only_behind_a_kernel_on_its_own_stream() {
    for (stream, kind) in [(1, Deadlock), (2, Cycle)] {
        let mut job = Job::new(&[&[0, 1], &[0, 1]]);
        for (rank, first, second) in [(0, 0, 1), (1, 1, 0)] {
            start_call(&job.simulation, job.place(first, rank), AllReduce, 8, 0);
            job.history(first, rank).callers.note_launch(Some(1), [1, 0]);
            job.history(second, rank).callers.note_launch(Some(stream), [1, 0]);
        }
        assert_eq!(job.cause(0, 0), (kind, vec![0, 1]));
    }
}

#[test]
fn a_rank_that_a_call_does_not_need_closes_no_cycle() {
    // Rank 1 needs only the root, or only the rank that has not sent.
    let waits: [fn(&Job); 3] = [
        |job| job.call(0, 1, Broadcast),
        |job| {
            [(Send, 2), (Receive, 0)]
                .into_iter()
                .for_each(|(way, peer)| job.transfer(0, 1, way, peer))
        },
        |job| {
            job.transfer(0, 2, Send, 1);
            job.history(0, 2).finish();
            [0, 2].into_iter().for_each(|peer| job.transfer(0, 1, Receive, peer));
        },
    ];
    for wait in waits {
        let mut job = Job::new(&[&[0, 1, 2], &[1, 2]]);
        wait(&job);
        job.call(1, 2, AllReduce);
        assert_eq!(job.cause(1, 2), (Straggler, vec![0]));
    }
}

#[test]
fn one_communicator_can_deadlock_or_lack_no_rank() {
    let mut job = Job::new(&[&[0, 1], &[2, 3], &[4, 5]]);
    job.transfer(0, 0, Send, 1);
    job.transfer(0, 1, Send, 0);
    assert_eq!(job.cause(0, 0), (Deadlock, vec![0, 1]));
    job.call(1, 2, AllReduce);
    job.transfer(1, 3, Receive, 2);
    assert_eq!(job.cause(1, 3), (Deadlock, vec![2, 3]));
    [4, 5].into_iter().for_each(|rank| job.call(2, rank, AllReduce));
    assert_eq!(job.cause(2, 4), (Link, vec![]));
}

#[test]
fn a_rank_that_waits_at_a_meeting_is_not_the_cause() {
    let mut job = Job::new(&[&[0, 1], &[1, 2]]);
    job.call(0, 0, AllReduce);
    job.simulation.ask(job.place(1, 1), Request::Contribute(vec![], Files::new()));
    job.simulation.ask(job.place(1, 1), Request::Wait(Meeting::Window));
    assert_eq!(job.cause(0, 0), (Straggler, vec![2]));
}
