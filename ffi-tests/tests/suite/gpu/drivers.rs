//! Drivers and GPUs that have less to offer: old versions, few queues, and a process that is ending.

use std::ptr::null_mut;
use std::sync::atomic::{AtomicPtr, Ordering};

use super::*;

#[test]
fn init_says_what_an_old_driver_or_gpu_lacks() {
    if !is_simulated() {
        return;
    }
    for (machine, cause) in [
        (["--driver-version", "11.8"], "too old for cuCtxGetId"),
        (["--driver-version", "12.0"], "CUDA error 222"),
        (["--compute-capability", "6.1"], "CUDA error 209"),
    ] {
        on_gpus(1).simulator(&machine).launch(|seat| {
            let code = call!(ncclCommInitRank(&mut null_mut(), 1, seat.unique_id(), 0));
            assert_failure(code, CUDA_ERROR, &[cause]);
        });
    }
}

#[test]
fn one_hardware_queue_serves_many_streams_and_grouped_ranks() {
    if !is_simulated() {
        return;
    }
    on_gpus(1).gpus(2).simulator(&["--queues", "1"]).launch(|_| {
        let ranks = init_all(4);
        let prepare = |count| ranks.iter().map(move |rank| floats(count).prepare(rank));
        let rounds = [10, 30_000, 1000].map(|count| prepare(count).collect::<Vec<_>>());
        rounds.iter().for_each(|calls| group(|| calls.iter().for_each(Call::issue)));
        rounds.into_iter().flatten().for_each(Call::check);
        ranks.into_iter().for_each(Rank::destroy);
    });
}

#[test]
fn a_communicator_may_be_destroyed_after_the_driver_has_shut_down() {
    static COMM: AtomicPtr<std::ffi::c_void> = AtomicPtr::new(null_mut());
    extern "C" fn destroy() {
        // Relaxed: the same thread stored it.
        let comm = COMM.load(Ordering::Relaxed);
        if !comm.is_null() {
            ok!(ncclCommDestroy(comm));
            std::fs::write("destroyed", "").unwrap();
        }
    }
    // SAFETY: registers a plain function, which runs after all that is registered later.
    unsafe { libc::atexit(destroy) };
    let outcome = on_gpus(2).launch(|seat| {
        let rank = Rank::join(seat);
        floats(100).run(&rank);
        // Relaxed: as above.
        COMM.store(rank.comm, Ordering::Relaxed);
    });
    assert!(outcome.is_none_or(|outcome| outcome.folder.path().join("destroyed").exists()));
}

/// The plan touches only the last of its chunks, and the simulator's memory is free until touched.
#[test]
fn chunks_are_found_beyond_four_gibibytes() {
    const CHUNKS: usize = 1 << 16;
    const CHUNK_BYTES: usize = 80 << 10;
    let last = CHUNKS - 1;
    let gpu = |(rank, peer)| {
        let step = |(index, kind)| {
            format!(
                r#"<step s="{index}" type="{kind}" srcbuf="i" srcoff="{last}" dstbuf="o"
                   dstoff="{last}" cnt="1" depid="-1" deps="-1" hasdep="0"/>"#
            )
        };
        format!(
            r#"<gpu id="{rank}" i_chunks="{CHUNKS}" o_chunks="{CHUNKS}" s_chunks="0">
               <tb id="0" send="{peer}" recv="{peer}" chan="0">{}</tb></gpu>"#,
            [(0, "s"), (1, "r")].map(step).concat()
        )
    };
    let plan = format!(
        r#"<algo name="far" coll="custom" inplace="0" proto="Simple" nchannels="1"
           nchunksperloop="{CHUNKS}" ngpus="2">{}</algo>"#,
        [(0, 1), (1, 0)].map(gpu).concat()
    );
    on_gpus(2).file("far.xml", plan).run(|rank| {
        let (mut send, mut recv, bytes) = (null_mut(), null_mut(), CHUNKS * CHUNK_BYTES);
        ok!(ncclMemAlloc(&mut send, bytes));
        ok!(ncclMemAlloc(&mut recv, bytes));
        let chunk_of =
            |owner: usize| Type::U32.pack((0..CHUNK_BYTES / 4).map(|at| (2 * at + owner) as u64));
        // SAFETY: the last chunk of the allocation.
        unsafe { rank.device.write(send.wrapping_add(last * CHUNK_BYTES), &chunk_of(rank.index)) };
        let (plan, none, kind) = (load_plan("far.xml"), null(), Type::U8 as i32);
        let (comm, stream) = (rank.comm, rank.device.stream);
        ok!(mscclRunAlgo(
            send, none, none, recv, none, none, bytes, kind, 0, 0, 0, plan, comm, stream
        ));
        // SAFETY: as above.
        let received =
            unsafe { rank.device.read(recv.wrapping_add(last * CHUNK_BYTES), CHUNK_BYTES) };
        assert!(received == chunk_of(1 - rank.index));
    });
}
