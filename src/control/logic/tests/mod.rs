mod departures;
mod diagnosis;

use std::time::Duration;

use oxccl_plan::Collective::{self, AllReduce, Broadcast};

use super::simulation::{HOST_TIMEOUT, Health, INIT_TIMEOUT, Simulation};
use super::*;
use crate::base::error::Code;
use crate::base::fingerprint::fingerprint;
use crate::base::transfer::Direction::{Receive, Send};
use oxccl_plan::{DataType, Signature};

const SECOND: Duration = Duration::from_secs(1);

#[track_caller]
fn assert_all_fail(simulation: &Simulation, code: Code, words: &str) {
    assert!(simulation.ranks().count() > 0);
    for (rank, process) in simulation.ranks() {
        let failure = process.failure();
        let is_right =
            failure.as_ref().is_some_and(|found| found.0 == code && found.1.contains(words));
        assert!(is_right, "rank {rank}: {failure:?}");
    }
}

#[track_caller]
fn assert_none_fails(simulation: &Simulation) {
    simulation
        .ranks()
        .for_each(|(rank, process)| assert_eq!(process.failure(), None, "rank {rank}"));
}

fn start_call(simulation: &Simulation, rank: u32, collective: Collective, count: usize, root: u32) {
    let call = Signature { root, ..Signature::new(collective, count, DataType::F32) };
    simulation.processes[rank as usize].history.start(&call, fingerprint(call));
}

fn make_calls(simulation: &Simulation, ranks: impl Iterator<Item = u32>, calls: usize) {
    for rank in ranks {
        (0..calls).for_each(|_| start_call(simulation, rank, AllReduce, 1024, 0));
        simulation.processes[rank as usize].history.finish();
    }
}

/// After this, the others' failures are what counts.
fn leave(simulation: &mut Simulation, ranks: impl Iterator<Item = u32> + Clone) {
    ranks.clone().for_each(|rank| simulation.ask(rank, Request::Leave(Manner::Closed)));
    simulation.run_for(SECOND);
    ranks.for_each(|rank| simulation.set_health(rank, Health::Ended));
}

#[test]
fn four_thousand_ranks_join_exchange_and_hear_of_a_death_over_a_few_connections_each() {
    const RANKS: u32 = 4096;
    for ranks_per_host in [1, 8, RANKS] {
        let mut simulation = Simulation::joined(RANKS, ranks_per_host, 1);
        for rank in 0..RANKS {
            simulation.ask(rank, Request::Contribute(rank.to_le_bytes().into(), Files::new()));
            (0..3).for_each(|byte| {
                simulation.ask(rank, Request::Post(RANKS - 1 - rank, simulation::mail(byte)))
            });
        }
        simulation.settle();
        let expected: Vec<_> = (0..RANKS).map(|rank| rank.to_le_bytes().to_vec()).collect();
        let values = |rank: &super::simulation::Process| rank.gathered[1].clone().unwrap().values;
        let first = values(&simulation.processes[0]);
        assert_eq!(*first, *expected);
        for (rank, process) in simulation.ranks() {
            assert!(
                process.joined_as == Some((rank, RANKS)) && Arc::ptr_eq(&values(process), &first)
            );
            assert_eq!(
                process.mail,
                [0, 1, 2].map(|byte| (RANKS - 1 - rank, simulation::mail(byte)))
            );
            assert!(process.events < 50, "rank {rank} had {} events", process.events);
        }
        assert!(simulation.processes[RANKS as usize].events < 2 * RANKS as usize);

        // The top of the tree, among others.
        leave(&mut simulation, 0..40);
        assert_none_fails(&simulation);
        simulation.set_health(3000, Health::Ended);
        simulation.run_for(SECOND);
        assert_all_fail(&simulation, Code::Remote, "rank 3000 has died");
        let most_connections =
            simulation.processes.iter().map(|process| process.most_connections).max();
        assert!(most_connections <= Some(14), "{most_connections:?} connections");
    }
}

#[test]
fn missing_ranks_are_listed_on_all_that_came() {
    let mut simulation = Simulation::new(4096, 8, 1);
    (0..4096)
        .filter(|rank| !matches!(rank, 0 | 8..16))
        .for_each(|rank| simulation.start(rank, |_| ()));
    simulation.run_for(INIT_TIMEOUT - SECOND);
    assert_none_fails(&simulation);
    assert_eq!(
        simulation.processes[4096].warnings,
        ["init has waited 60s for ranks [0, 8-15] to join"]
    );
    simulation.run_for(2 * SECOND);
    assert_all_fail(&simulation, Code::Timeout, "ranks [0, 8-15] did not join within 100s");
    assert!(simulation.processes[4096].most_connections <= 17);
}

#[test]
fn ranks_that_conflict_all_fail() {
    type Edit = fn(&mut CheckIn);
    let cases: [(Edit, _, _); 3] = [
        (|own| own.rank = 1, Code::InvalidUsage, "two ranks joined as rank 1"),
        (|own| own.ranks = 4, Code::InvalidUsage, "rank 2 expects 4 ranks, but rank "),
        (|own| own.contact.address.tcp = None, Code::System, "rank 2 has no network interface"),
    ];
    for (edit, code, words) in cases {
        let mut simulation = Simulation::new(3, 2, 1);
        (0..2).for_each(|rank| simulation.start(rank, |_| ()));
        simulation.start(2, edit);
        simulation.run_for(4 * SECOND);
        assert_all_fail(&simulation, code, words);
    }
}

#[test]
fn a_split_orders_each_colour_by_key_and_then_by_rank() {
    let mut simulation = Simulation::new(200, 8, 1);
    for rank in 0..200 {
        let split = SplitKey { color: Some(rank % 50), key: -(rank / 100) };
        simulation.start(rank as u32, |own| own.split = split);
    }
    simulation.settle();
    for (rank, process) in simulation.ranks() {
        assert_eq!(process.joined_as, Some(([2, 3, 0, 1][rank as usize / 50], 4)));
        assert!(process.gathered[0].is_ok());
    }
}

#[test]
fn a_fault_at_any_moment_of_init_leaves_no_rank_waiting() {
    for seed in 0..600 {
        let mut simulation = Simulation::new(24, 1 + seed as u32 % 9, seed);
        (0..24).for_each(|rank| simulation.start(rank, |_| ()));
        (0..simulation.random(500)).for_each(|_| _ = simulation.step());
        // The last is the root.
        let victim = simulation.random(25);
        match seed % 3 {
            0 if victim < 24 => leave(&mut simulation, victim..=victim),
            1 => simulation.set_health(victim, Health::CutOff),
            _ => simulation.set_health(victim, Health::Ended),
        }
        simulation.run_for(INIT_TIMEOUT + 10 * SECOND);
        for (rank, process) in simulation.ranks() {
            assert_eq!(process.gathered.len(), 1, "seed {seed}, rank {rank}");
            let may_go_on = victim == 24 || seed % 3 == 0;
            assert!(may_go_on || process.failure().is_some(), "seed {seed}, rank {rank}");
            // Ranks that have given up are not among the dead.
            let sentence = process.failure().map(|(_, sentence)| sentence).unwrap_or_default();
            assert!(seed % 3 == 1 || !sentence.contains("dead or lost"), "seed {seed}: {sentence}");
        }
    }
}

#[test]
fn a_rank_that_gives_up_on_init_is_not_blamed_for_it() {
    for seed in 0..2000 {
        let mut simulation = Simulation::new(9, 1 + seed as u32 % 9, seed);
        simulation.gives_up = true;
        (0..9).for_each(|rank| simulation.start(rank, |_| ()));
        while simulation.processes[0].joined_as.is_none() {
            assert!(simulation.step());
        }
        (0..simulation.random(30)).for_each(|_| _ = simulation.step());
        let victim = simulation.random(9);
        simulation.set_health(victim, Health::Ended);
        simulation.run_for(2 * SECOND);
        assert_all_fail(&simulation, Code::Remote, &format!("rank {victim} "));
    }
}

#[test]
fn departures_in_any_order_are_no_deaths_and_hide_none() {
    for seed in 0..100 {
        let mut simulation = Simulation::joined(40, 1 + seed as u32 % 9, seed);
        let mut staying: Vec<_> = (0..40).collect();
        let mut take = |simulation: &mut Simulation| {
            staying.swap_remove(simulation.random(staying.len() as u32) as usize)
        };
        let mut leavers = Vec::new();
        for _ in 0..simulation.random(39) {
            leavers.push(take(&mut simulation));
            simulation.ask(leavers[leavers.len() - 1], Request::Leave(Manner::Exited));
            (0..simulation.random(30)).for_each(|_| _ = simulation.step());
        }
        simulation.run_for(5 * SECOND);
        assert_none_fails(&simulation);
        let victim = take(&mut simulation);
        leavers
            .into_iter()
            .chain([victim])
            .for_each(|rank| simulation.set_health(rank, Health::Ended));
        simulation.run_for(SECOND);
        assert_all_fail(&simulation, Code::Remote, &format!("rank {victim} has died"));
    }
}

#[test]
fn stopped_ranks_are_never_dead_and_news_goes_round_them() {
    let mut simulation = Simulation::joined(64, 8, 1);
    // All neighbours of rank 9 and of the host of ranks 24 to 31.
    let stopped = [0, 8, 10, 13, 14, 15, 23, 32];
    stopped.into_iter().for_each(|rank| simulation.set_health(rank, Health::Stopped));
    simulation.run_for(10 * HOST_TIMEOUT);
    assert_none_fails(&simulation);
    simulation.set_health(50, Health::Ended);
    simulation.run_for(2 * SECOND);
    assert_all_fail(&simulation, Code::Remote, "rank 50 has died");
    stopped.into_iter().for_each(|rank| simulation.set_health(rank, Health::Running));
    simulation.run_for(SECOND);
    assert_all_fail(&simulation, Code::Remote, "rank 50 has died");
}

#[test]
fn a_cut_connection_is_named_and_is_no_death() {
    for seed in 0..50 {
        let ranks = 2 + seed as u32 % 11;
        let mut simulation = Simulation::joined(ranks, 3, seed);
        let one = simulation.random(ranks);
        let other = simulation.cut_a_connection(one);
        simulation.run_for(5 * SECOND);
        let words = format!("between ranks {} and {} was cut", one.min(other), one.max(other));
        assert_all_fail(&simulation, Code::Remote, &words);
    }
}

#[test]
fn a_goodbye_that_is_lost_with_its_connection_is_repeated() {
    for seed in 0..50 {
        let mut simulation = Simulation::joined(2, 1, seed);
        simulation.set_health(1, Health::Stopped);
        simulation.ask(0, Request::Leave(Manner::Closed));
        simulation.settle();
        simulation.cut_a_connection(0);
        simulation.set_health(1, Health::Running);
        simulation.run_for(5 * SECOND);
        assert_none_fails(&simulation);
        start_call(&simulation, 1, AllReduce, 8, 0);
        simulation.run_for(SECOND);
        simulation.set_health(0, Health::Ended);
        assert_all_fail(&simulation, Code::Remote, "rank 0 destroyed or aborted");
    }
}

#[test]
fn a_death_is_known_in_time_although_its_host_answers_no_more() {
    let mut simulation = Simulation::joined(2, 1, 1);
    simulation.set_health(0, Health::Ended);
    simulation.set_health(0, Health::CutOff);
    simulation.run_for(2 * SECOND);
    assert_all_fail(&simulation, Code::Remote, "rank 0 has died");
}

#[test]
fn a_silent_host_is_lost_after_its_timeout() {
    let mut simulation = Simulation::joined(64, 8, 1);
    (8..16).for_each(|rank| simulation.set_health(rank, Health::CutOff));
    simulation.run_for(HOST_TIMEOUT - SECOND);
    assert_none_fails(&simulation);
    simulation.run_for(2 * SECOND);
    assert_all_fail(&simulation, Code::Remote, "in all, ranks [8, 15] are dead or lost");
}

#[test]
fn one_ranks_error_reaches_all() {
    let mut simulation = Simulation::joined(100, 8, 1);
    simulation.ask(77, Request::Investigate(Error::new(Code::System, "the link is down")));
    simulation.run_for(SECOND);
    assert_eq!(simulation.processes[77].failure(), Some((Code::System, "the link is down".into())));
    simulation.set_health(77, Health::Stopped);
    assert_all_fail(&simulation, Code::Remote, "rank 77 failed: the link is down");
}

#[test]
fn an_echo_yields_to_the_error_behind_it() {
    for code in [Code::System, Code::InvalidUsage, Code::Remote] {
        let mut simulation = Simulation::joined(6, 6, 1);
        // A poll then takes its full time.
        simulation.set_health(5, Health::Stopped);
        (1..3).for_each(|rank| simulation.ask(rank, Request::Investigate(Error::echo(3))));
        simulation.run_for(SECOND / 10);
        simulation.ask(3, Request::Investigate(Error::new(code, "the cause")));
        leave(&mut simulation, 2..3);
        simulation.run_for(2 * SECOND);
        simulation.set_health(3, Health::Stopped);
        assert_all_fail(&simulation, Code::Remote, "rank 3 failed: the cause");
    }
}

#[test]
fn a_link_that_breaks_as_a_rank_aborts_is_explained_by_the_abort() {
    let mut simulation = Simulation::joined(3, 1, 1);
    (0..3).for_each(|rank| start_call(&simulation, rank, AllReduce, 8, 0));
    simulation.ask(0, Request::Investigate(Error::new(Code::System, "cannot connect")));
    simulation.run_for(SECOND / 4);
    leave(&mut simulation, 2..3);
    assert_all_fail(&simulation, Code::Remote, "rank 2 destroyed or aborted");
}

#[test]
fn an_exchange_names_the_ranks_that_never_contribute() {
    let mut simulation = Simulation::joined(30, 8, 1);
    simulation.set_health(21, Health::Stopped);
    for rank in (0..30).filter(|&rank| rank != 13) {
        simulation.ask(rank, Request::Contribute(Vec::new(), Files::new()));
    }
    simulation.run_for(INIT_TIMEOUT + 2 * SECOND);
    assert_all_fail(&simulation, Code::Timeout, "ranks [13, 21] did not answer within 100s");
}

#[test]
fn a_departure_fails_only_ranks_that_need_more_from_the_leaver() {
    for needs_transfer in [false, true] {
        let mut simulation = Simulation::joined(6, 2, 1);
        let history =
            |simulation: &Simulation, rank: usize| simulation.processes[rank].history.clone();
        history(&simulation, 0).start_transfer(Send, 1);
        make_calls(&simulation, 0..1, 3);
        leave(&mut simulation, 0..1);
        // A rank may be late for what the leaver has done, or wait for others.
        make_calls(&simulation, 1..6, 2);
        (1..6).for_each(|rank| start_call(&simulation, rank, AllReduce, 1024, 0));
        history(&simulation, 1).start_transfer(Receive, 0);
        history(&simulation, 2).start_transfer(Receive, 3);
        simulation.run_for(20 * SECOND);
        assert_none_fails(&simulation);

        history(&simulation, 1).finish();
        let words = if needs_transfer {
            history(&simulation, 1).start_transfer(Receive, 0);
            "rank 0 destroyed or aborted its communicator without matching a send or receive of rank 1"
        } else {
            start_call(&simulation, 1, AllReduce, 1024, 0);
            "rank 0 destroyed or aborted its communicator without finishing call 4"
        };
        simulation.run_for(SECOND);
        assert_all_fail(&simulation, Code::Remote, words);
    }
}

#[test]
fn any_transfer_that_the_leaver_did_not_finish_fails_its_partner() {
    // What rank 0 has finished, what it was in when it left, and what rank 1 then waits in.
    let cases =
        [(&[][..], &[Send, Send][..], Receive), (&[Send], &[], Send), (&[Send], &[Receive], Send)];
    for ((finished, outstanding, awaited), ranks) in cases.into_iter().zip([2, 2, 100]) {
        let mut simulation = Simulation::joined(ranks, 2, 1);
        let history = simulation.processes[0].history.clone();
        (2..ranks).step_by(2).for_each(|peer| history.start_transfer(Send, peer));
        finished.iter().for_each(|&direction| history.start_transfer(direction, 1));
        history.finish();
        outstanding.iter().for_each(|&direction| history.start_transfer(direction, 1));
        leave(&mut simulation, 0..1);
        simulation.processes[1].history.start_transfer(awaited, 0);
        simulation.run_for(SECOND);
        assert_all_fail(&simulation, Code::Remote, "without matching a send or receive of rank 1");
    }
}

#[test]
fn a_mismatch_counts_although_its_calls_are_forgotten_before_the_answer_comes() {
    let mut simulation = Simulation::joined(2, 2, 1);
    (0..2).for_each(|rank| start_call(&simulation, rank, Broadcast, 8, rank));
    simulation.set_health(1, Health::Stopped);
    simulation.run_for(SECOND);
    make_calls(&simulation, 0..1, 2000);
    simulation.set_health(0, Health::Stopped);
    simulation.set_health(1, Health::Running);
    simulation.settle();
    make_calls(&simulation, 1..2, 4000);
    simulation.set_health(0, Health::Running);
    simulation.settle();
    assert_all_fail(&simulation, Code::InvalidUsage, "differ in the arguments or plan of call 1 ");
}

#[test]
fn a_mismatch_is_named_even_if_ranks_have_long_gone_past_it() {
    let mut simulation = Simulation::joined(200, 8, 1);
    make_calls(&simulation, 0..200, 5000);
    simulation.run_for(3 * SECOND);
    assert_none_fails(&simulation);
    for rank in 0..200 {
        start_call(&simulation, rank, Broadcast, 8, if rank == 131 { 131 } else { 0 });
        make_calls(&simulation, rank..=rank, 300 + rank as usize);
    }
    simulation.run_for(3 * SECOND);
    let words = "call 5001 (broadcast of 8 f32): its root is 131 on rank 131, but 0 on ranks [0-130, 132-199]";
    assert_all_fail(&simulation, Code::InvalidUsage, words);
}

#[test]
fn a_failed_call_is_explained_by_the_mismatch_behind_it() {
    let mut simulation = Simulation::joined(4, 4, 1);
    (0..4).for_each(|rank| {
        start_call(&simulation, rank, AllReduce, if rank == 2 { 1000 } else { 1024 }, 0)
    });
    simulation.ask(3, Request::Investigate(Error::new(Code::InvalidUsage, "a different call")));
    simulation.settle();
    assert_all_fail(
        &simulation,
        Code::InvalidUsage,
        "count is 1000 on rank 2, but 1024 on ranks [0, 1, 3]",
    );
}

#[test]
fn a_mismatch_is_named_although_the_odd_rank_misses_a_poll() {
    let mut simulation = Simulation::joined(2, 2, 1);
    (0..2).for_each(|rank| start_call(&simulation, rank, Broadcast, 8, rank));
    // Rank 1 answers the comparison, and is stopped before it sees the question.
    simulation.set_health(1, Health::Stopped);
    simulation.run_for(SECOND);
    simulation.set_health(0, Health::Stopped);
    simulation.set_health(1, Health::Running);
    simulation.settle();
    simulation.set_health(1, Health::Stopped);
    simulation.set_health(0, Health::Running);
    simulation.run_for(SECOND * 3 / 2);
    simulation.set_health(1, Health::Running);
    simulation.run_for(SECOND);
    assert_all_fail(&simulation, Code::InvalidUsage, "root is 1 on rank 1, but 0 on rank 0");
}

#[test]
fn a_stall_draws_one_warning_that_names_the_straggler() {
    let mut simulation = Simulation::joined(8, 4, 1);
    make_calls(&simulation, 0..8, 49);
    (0..8)
        .filter(|&rank| rank != 5)
        .for_each(|rank| start_call(&simulation, rank, AllReduce, 7, 0));
    let warnings = |simulation: &Simulation| -> Vec<_> {
        simulation.processes.iter().flat_map(|process| process.warnings.clone()).collect()
    };
    simulation.run_for(59 * SECOND);
    assert!(warnings(&simulation).is_empty());
    simulation.run_for(600 * SECOND);
    let expected = "nothing has finished for 60s: the root cause is global rank 5 (process 5 on host), \
                    which has not made its call: global rank 0 waits in call 50 (allreduce of 7 f32) \
                    of communicator 0000000000000000 for global rank 5. In communicator \
                    0000000000000000 of 8 ranks: waiting for rank 5; ranks [0-4, 6, 7] are in call 50 \
                    (allreduce of 7 f32); rank 5 is idle after call 49 (allreduce of 1024 f32)";
    assert_eq!(warnings(&simulation), [expected]);
    assert_none_fails(&simulation);

    simulation.set_health(5, Health::Stopped);
    simulation.ask(2, Request::Status);
    simulation.run_for(2 * SECOND);
    let status = simulation.processes[2].statuses[0].to_string();
    assert!(
        status.starts_with("waiting for rank 5;") && status.ends_with("rank 5 does not answer")
    );
}

#[test]
fn a_revoked_call_is_no_stall() {
    let mut simulation = Simulation::joined(2, 2, 1);
    start_call(&simulation, 0, AllReduce, 7, 0);
    simulation.processes[0].history.interrupt();
    simulation.run_for(100 * SECOND);
    assert!(simulation.ranks().all(|(_, process)| process.warnings.is_empty()));
}

#[test]
fn a_rank_that_finds_no_root_warns_once_and_gives_up_in_the_end() {
    let mut simulation = Simulation::new(2, 1, 1);
    simulation.root_kind = RootKind::AtFixedAddress;
    simulation.set_health(2, Health::Ended);
    simulation.start(1, |_| ());
    simulation.run_for(INIT_TIMEOUT + SECOND);
    assert_eq!(simulation.processes[1].warnings, ["init has waited 60s for rank 0 (Refused)"]);
    assert_all_fail(&simulation, Code::Timeout, "rank 0 did not join");
}
