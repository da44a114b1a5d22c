//! The kernels under gpusim's weak memory, and the proof that it would notice a mistake in them.

use std::panic::{AssertUnwindSafe, catch_unwind};

use super::nvls::dependent_switched_calls;
use super::registered::{dependent_zero_copy_calls, gathers_of_a_changing_input};
use super::shots::{back_to_back, chained_sums};
use super::staged::staged_calls;
use super::*;
use crate::one_sided::gpus::read_around_a_put;
use crate::properties::seeded;
use crate::transfers::Message;

const WRONG_RESULT: &str = "elements are wrong";
const WRONG_MESSAGE: &str = "wrong buffer after a receive";
const ENDLESS_POLL: &str = "need never see the new value";

/// Small buffers, so that a short call uses each slot many times.
pub fn weak(job: Job, protocol: &str, seed: u64) -> Job {
    job.simulator(&["--weak-memory", "--seed", &seed.to_string()])
        .env("NCCL_PROTO", protocol)
        .env("NCCL_BUFFSIZE", "8192")
}

fn over_pcie(job: Job) -> Job {
    job.simulator(&["--links", "pcie"]).env("NCCL_P2P_LEVEL", "SYS")
}

fn broadcast(count: usize) -> Case {
    Case { count, ..Case::new(Collective::Broadcast) }
}

/// In the broadcast some blocks only receive, so no fence of theirs makes up for a missing acquire.
fn collectives(rank: &Rank) {
    broadcast(30_000).run(rank);
    floats(10_001).run(rank);
}

/// One group, in which the second call's blocks read what other blocks wrote in the first.
fn dependent_calls(rank: &Rank) {
    for seed in 0..4 {
        let first = Case { seed, ..broadcast(6000 * rank.ranks) }.prepare(rank);
        let mut second = Case { seed, count: 6000, ..Case::new(Collective::Scatter) }.prepare(rank);
        second.send = first.recv;
        group(|| [&first, &second].map(Call::issue));
        first.check();
        second.check();
    }
}

/// Enough sends, of both protocols, for LL's flags to wrap on every stripe.
fn sends(rank: &Rank) {
    let sizes = [8, 60_000, 20_000, 150_000, 60_000].into_iter().cycle().take(40);
    let messages =
        Vec::from_iter((0..).zip(sizes).map(|(seed, it)| Message::new(rank, 0, 1, it, seed)));
    group(|| messages.iter().for_each(Message::issue));
    messages.iter().for_each(Message::check);
}

/// An all-to-all among two ranks, in which one block hands a chunk to another through scratch.
fn with_relay_plan(job: Job) -> Job {
    let step = |index, kind, (from, source), (to, target), waits_for, is_awaited| {
        format!(
            r#"<step s="{index}" type="{kind}" srcbuf="{from}" srcoff="{source}" dstbuf="{to}"
               dstoff="{target}" cnt="1" depid="{waits_for}" deps="{waits_for}" hasdep="{is_awaited}"/>"#
        )
    };
    let gpu = |rank, peer| {
        let put = step(0, "cpy", ("i", rank), ("s", 0), -1, 1);
        let take = step(0, "cpy", ("s", 0), ("o", rank), 0, 0);
        let send = step(0, "s", ("i", peer), ("o", rank), -1, 0);
        let receive = step(1, "r", ("i", rank), ("o", peer), -1, 0);
        let back = bounce(peer as usize, 1);
        format!(
            r#"<gpu id="{rank}" i_chunks="2" o_chunks="2" s_chunks="2">
               <tb id="0" send="-1" recv="-1" chan="0">{put}</tb>
               <tb id="1" send="-1" recv="-1" chan="0">{take}</tb>
               <tb id="2" send="{peer}" recv="{peer}" chan="0">{send}{receive}{back}</tb></gpu>"#
        )
    };
    let plan = format!(
        r#"<algo name="relay" coll="alltoall" inplace="0" proto="LL" nchannels="1"
           nchunksperloop="2" ngpus="2">{}{}</algo>"#,
        gpu(0, 1),
        gpu(1, 0)
    );
    job.file("relay.xml", plan).env("MSCCL_XML_FILES", "relay.xml")
}

fn relay(rank: &Rank) {
    all_to_all(8000).run(rank);
    assert_eq!(rank.last_algorithm(), "relay.xml");
}

fn passes_under_each_protocol(job: Job) {
    if !is_simulated() {
        return;
    }
    let seed = seeded(30).u64(..);
    for protocol in PROTOCOLS {
        weak(job.clone(), protocol, seed).run(|rank| {
            collectives(rank);
            dependent_calls(rank);
            let mut rng = seeded(31);
            let calls: Vec<_> = (0..6)
                .map(|_| Case::random(&mut rng, rank.ranks, 32 << 10).prepare(rank))
                .collect();
            let ring = |from| Message::new(rank, from, (from + 1) % rank.ranks, 60_000, 0);
            let messages: Vec<_> = (0..rank.ranks).map(ring).collect();
            group(|| {
                calls.iter().for_each(Call::issue);
                messages.iter().for_each(Message::issue);
            });
            calls.into_iter().for_each(Call::check);
            messages.iter().for_each(Message::check);
        });
    }
}

#[test]
fn nvlink_between_threads() {
    passes_under_each_protocol(on_gpus(3).threads(true));
}

#[test]
fn nvlink_between_processes() {
    passes_under_each_protocol(on_gpus(2));
}

#[test]
fn pcie() {
    passes_under_each_protocol(over_pcie(on_gpus(3).threads(true)));
}

#[test]
fn host_memory() {
    passes_under_each_protocol(on_gpus(3).threads(true).env("NCCL_P2P_DISABLE", "1"));
}

#[test]
fn network() {
    passes_under_each_protocol(on_gpus(3).hosts(&[2, 1]));
}

#[test]
fn one_gpu() {
    passes_under_each_protocol(on_gpus(3).threads(true).gpus(1));
}

#[test]
fn sends_of_both_protocols() {
    for job in [pair(), over_pcie(pair())] {
        if is_simulated() {
            weak(job, "Simple", seeded(30).u64(..)).run(sends);
        }
    }
}

#[test]
fn blocks_that_wait_for_each_other() {
    if is_simulated() {
        weak(with_relay_plan(pair()), "LL", seeded(30).u64(..)).run(relay);
    }
}

/// Threads share one engine, so what they see of each other does not depend on the host's scheduler.
fn pair() -> Job {
    on_gpus(2).threads(true).deadline(Duration::from_secs(60))
}

fn networked() -> Job {
    pair().env("NCCL_P2P_DISABLE", "1").env("NCCL_SHM_DISABLE", "1")
}

/// A zero-copy job fences after its last read. In gpusim that drops the copies which a later job's
/// missing acquire would find, whereas a GPU may also load early.
fn with_fences_that_only_release(job: Job) -> Job {
    job.simulator(&["--rewrite-ptx", "fence.acq_rel.sys=fence.release.sys"])
}

fn switched() -> Job {
    super::nvls::forced(pair(), "--multicast").env("NCCL_MAX_CTAS", "1")
}

fn mutated(job: Job, protocol: &str, rewrite: &str, seed: u64) -> Job {
    weak(job, protocol, seed).simulator(&["--rewrite-ptx", rewrite])
}

/// The host's timing also shapes a run, so a mutation gets a few.
fn assert_caught(job: Job, protocol: &str, body: fn(&Rank), rewrite: &str, symptom: &str) {
    if !is_simulated() || !Executor::Cuda.is_available() {
        return;
    }
    let failure = (0..4).find_map(|attempt| {
        let job = mutated(job.clone(), protocol, rewrite, seeded(32 + attempt).u64(..));
        catch_unwind(AssertUnwindSafe(|| job.run(body))).err()
    });
    let failure = failure.unwrap_or_else(|| panic!("`{rewrite}` went unnoticed"));
    let message = failure.downcast_ref::<String>().unwrap();
    assert!(message.contains(symptom), "`{rewrite}` failed in another way:\n{message}");
}

macro_rules! mutations {
    ($($name:ident: $job:expr, $protocol:literal, $body:ident, $rewrite:literal => $symptom:ident;)*) => {
        mod catches {
            use super::*;
            $(
                #[test]
                fn $name() {
                    assert_caught($job, $protocol, $body, $rewrite, $symptom);
                }
            )*
        }
    };
}

mutations! {
    simple_without_its_fence: pair(), "Simple", collectives, "st.release.sys=st.relaxed.sys" => WRONG_RESULT;
    simple_with_a_narrow_fence: pair(), "Simple", collectives, "st.release.sys=st.release.gpu" => WRONG_RESULT;
    simple_without_its_acquire: pair(), "Simple", collectives, "ld.acquire.sys=ld.relaxed.sys" => WRONG_RESULT;
    simple_with_a_narrow_poll: pair(), "Simple", collectives, "ld.acquire.sys=ld.acquire.gpu" => ENDLESS_POLL;
    simple_with_a_plain_poll: pair(), "Simple", collectives, "ld.acquire.sys=ld" => ENDLESS_POLL;
    a_plain_poll_for_room: pair(), "LL", collectives, "ld.relaxed.sys=ld" => ENDLESS_POLL;
    ll_with_a_plain_poll: pair(), "LL", collectives, "ld.volatile.global=ld.global" => ENDLESS_POLL;
    ll_with_a_narrow_poll: pair(), "LL", collectives, "ld.volatile.global=ld.relaxed.gpu.global" => ENDLESS_POLL;
    ll128_with_a_plain_poll: pair(), "LL128", collectives, "ld.volatile.global=ld.global" => ENDLESS_POLL;
    ll128_with_a_narrow_poll: pair(), "LL128", collectives, "ld.volatile.global=ld.relaxed.gpu.global" => ENDLESS_POLL;
    ll128_with_plain_stores: pair(), "LL128", collectives, "st.volatile.global=st.global" => WRONG_RESULT;
    ll128_without_a_fence_on_pcie: over_pcie(pair()), "LL128", collectives, "st.release.sys=st.relaxed.sys" => WRONG_RESULT;
    ll128_with_a_narrow_fence_in_host_memory: pair().env("NCCL_P2P_DISABLE", "1"), "LL128", collectives, "st.release.sys=st.release.gpu" => WRONG_RESULT;
    simple_without_its_fence_on_a_network: networked(), "Simple", collectives, "st.release.sys=st.relaxed.sys" => WRONG_RESULT;
    a_shot_with_a_plain_poll: pair(), "LL", back_to_back, "ld.volatile.global=ld.global" => ENDLESS_POLL;
    a_quick_shot_with_a_plain_poll: pair(), "LL", chained_sums, "ld.volatile.global=ld.global" => ENDLESS_POLL;
    a_shot_that_starts_early_and_does_not_wait: pair().env("OXCCL_TIMEOUT", "2"), "LL", chained_sums, "griddepcontrol.wait;=" => WRONG_RESULT;
    a_zero_copy_job_without_its_fences: pair(), "Simple", dependent_zero_copy_calls, "fence.acq_rel.sys;=" => WRONG_RESULT;
    a_zero_copy_job_with_a_narrow_poll: pair(), "Simple", dependent_zero_copy_calls, "ld.acquire.sys=ld.acquire.gpu" => ENDLESS_POLL;
    a_zero_copy_job_without_its_acquires: with_fences_that_only_release(pair()), "Simple", dependent_zero_copy_calls, "ld.acquire.sys=ld.relaxed.sys" => WRONG_RESULT;
    a_zero_copy_gather_without_its_acquire: with_fences_that_only_release(pair()), "Simple", gathers_of_a_changing_input, "ld.acquire.sys=ld.relaxed.sys" => WRONG_RESULT;
    a_staged_job_without_its_release: pair(), "Simple", staged_calls, "st.release.sys=st.relaxed.sys" => WRONG_RESULT;
    a_staged_job_with_a_narrow_release: pair(), "Simple", staged_calls, "st.release.sys=fence.acq_rel.gpu; st.relaxed.sys" => WRONG_RESULT;
    a_staged_job_without_its_acquire: pair(), "Simple", staged_calls, "ld.acquire.sys=ld.relaxed.sys" => WRONG_RESULT;
    a_staged_job_with_a_narrow_poll: pair(), "Simple", staged_calls, "ld.acquire.sys=ld.acquire.gpu" => ENDLESS_POLL;
    nvls_without_its_release: switched(), "Simple", dependent_switched_calls, "st.release.sys=st.relaxed.sys" => WRONG_RESULT;
    nvls_without_its_acquire: switched(), "Simple", dependent_switched_calls, "ld.acquire.sys=ld.relaxed.sys" => WRONG_RESULT;
    progress_without_a_release: with_relay_plan(pair()), "LL", relay, "st.release.gpu=st.relaxed.gpu" => WRONG_RESULT;
    progress_with_a_narrow_release: with_relay_plan(pair()), "LL", relay, "st.release.gpu=st.release.cta" => WRONG_RESULT;
    progress_without_an_acquire: with_relay_plan(pair()), "LL", relay, "ld.acquire.gpu=ld.relaxed.gpu" => WRONG_RESULT;
    progress_with_a_plain_poll: with_relay_plan(pair()), "LL", relay, "ld.acquire.gpu=ld" => ENDLESS_POLL;
    jobs_without_fences_between_them: pair(), "LL", dependent_calls, "fence.acq_rel.gpu;=" => WRONG_RESULT;
    jobs_with_narrow_fences_between_them: pair(), "LL", dependent_calls, "fence.acq_rel.gpu=fence.acq_rel.cta" => WRONG_RESULT;
    a_send_without_its_acquire: pair(), "Simple", sends, "ld.acquire.sys=ld.relaxed.sys" => WRONG_MESSAGE;
    a_short_send_with_a_plain_poll: pair(), "Simple", sends, "ld.volatile.global=ld.global" => ENDLESS_POLL;
    a_put_without_its_fences: pair(), "Simple", read_around_a_put, "fence.acq_rel.sys;=" => WRONG_RESULT;
}

/// So it is the torn lines that LL128 fails on above, and not rewriting as such.
#[test]
fn flags_need_no_fence_where_they_arrive_with_their_data() {
    for (job, protocol) in [(pair(), "LL128"), (over_pcie(pair()), "LL")] {
        if is_simulated() {
            let job = mutated(job, protocol, "fence.acq_rel.sys;=", 0);
            job.simulator(&["--rewrite-ptx", "st.release.sys=st.relaxed.sys"]).run(collectives);
        }
    }
}

/// So the two mutations that start from such fences fail for their acquires alone.
#[test]
fn zero_copy_jobs_take_their_order_from_their_acquires() {
    if is_simulated() {
        weak(with_fences_that_only_release(pair()), "Simple", seeded(32).u64(..)).run(|rank| {
            dependent_zero_copy_calls(rank);
            gathers_of_a_changing_input(rank);
        });
    }
}
