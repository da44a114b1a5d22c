//! Calls as a CUDA program sees them: asynchronous, ordered by streams, with contexts left alone.

use std::ptr::null_mut;

use super::*;

fn current_context() -> cuda::Context {
    let mut context = null_mut();
    cuda!(cuCtxGetCurrent(&mut context));
    context
}

#[test]
fn a_call_returns_before_its_peer_has_made_it() {
    on_gpus(2).launch(|worker| {
        let rank = Rank::join(worker);
        let calls = [100, 300_000, 7].map(|count| floats(count).prepare(&rank));
        if worker.index == 1 {
            worker.barrier();
        }
        calls.iter().for_each(Call::issue);
        if worker.index == 0 {
            assert_waits(rank.device.stream);
            worker.barrier();
        }
        // Finalize alone waits for the work.
        ok!(ncclCommFinalize(rank.comm));
        cuda!(cuStreamQuery(rank.device.stream));
        calls.into_iter().for_each(Call::check);
        rank.destroy();
    });
}

#[test]
fn the_callers_context_is_left_as_it_was() {
    on_gpus(1).gpus(3).launch(|_| {
        let devices = [0, 1, 2].map(|index| Device::open(Executor::Cuda, index, 3));
        for context in [devices[2].context, null_mut()] {
            let leaves_it = |action: &mut dyn FnMut()| {
                cuda!(cuCtxSetCurrent(context));
                action();
                assert_eq!(current_context(), context);
            };
            let (mut comms, mut memory) = ([null_mut(); 2], null_mut());
            leaves_it(&mut || ok!(ncclCommInitAll(comms.as_mut_ptr(), 2, null())));
            let rank =
                |index: usize| Rank { index, ranks: 2, comm: comms[index], device: devices[index] };
            let ranks = [0, 1].map(rank);
            let calls = ranks.each_ref().map(|rank| floats(1000).prepare(rank));
            leaves_it(&mut || group(|| calls.iter().for_each(Call::issue)));
            calls.into_iter().for_each(Call::check);
            leaves_it(&mut || ok!(ncclMemAlloc(&mut memory, 100)));
            leaves_it(&mut || ok!(ncclMemFree(memory)));
            leaves_it(&mut || ok!(ncclCommDestroy(comms[0])));
            leaves_it(&mut || ok!(ncclCommAbort(comms[1])));
        }
    });
}

#[test]
fn with_no_context_a_rank_takes_the_first_gpu() {
    on_gpus(1).gpus(2).launch(|worker| {
        cuda!(cuCtxSetCurrent(null_mut()));
        let (rank, mut ordinal) = (Rank::join(worker), -1);
        ok!(ncclCommCuDevice(rank.comm, &mut ordinal));
        assert_eq!((ordinal, current_context()), (0, null_mut()));
        floats(100).run(&rank);
        rank.destroy();
    });
}

#[test]
fn calls_on_one_communicator_keep_their_order_across_streams() {
    on_gpus(2).launch(|worker| {
        let rank = Rank::join(worker);
        let buffer = Buffer::new(&rank.device, &integers(1));
        let streams = [new_stream(), null_mut(), new_stream(), rank.device.stream];
        // All of rank 0's kernels are enqueued while the first cannot finish.
        if worker.index == 1 {
            worker.barrier();
        }
        streams.iter().for_each(|&stream| double(&buffer, rank.comm, stream));
        if worker.index == 0 {
            assert_waits(rank.device.stream);
            worker.barrier();
        }
        assert!(buffer.read() == integers(16));
        rank.destroy();
    });
}

/// Each thread's default stream has the same handle, and a new stream may get a destroyed one's.
#[test]
fn calls_keep_their_order_when_a_handle_names_another_stream() {
    const PER_THREAD: usize = 2;
    on_gpus(2).launch(|worker| {
        let rank = Rank::join(worker);
        let buffer = Buffer::new(&rank.device, &integers(1));
        // All of rank 0's kernels are enqueued while the first cannot finish.
        if worker.index == 1 {
            worker.barrier();
        }
        let (at, comm) = (buffer.at(0) as usize, rank.comm as usize);
        let context = current_context() as usize;
        let double_on = move |stream| {
            let (at, kind) = (at as Address, Type::U32 as i32);
            ok!(ncclAllReduce(at, at, 256, kind, 0, comm as Comm, stream));
        };
        for _ in 0..2 {
            let caller = thread::spawn(move || {
                cuda!(cuCtxSetCurrent(context as cuda::Context));
                double_on(PER_THREAD as Stream);
            });
            caller.join().unwrap();
        }
        for stream in std::iter::repeat_with(new_stream).take(2) {
            double_on(stream);
            cuda!(cuStreamDestroy_v2(stream));
        }
        double_on(rank.device.stream);
        if worker.index == 0 {
            assert_waits(rank.device.stream);
            worker.barrier();
        }
        assert!(buffer.read() == integers(32));
        rank.destroy();
    });
}

#[test]
fn a_group_waits_for_all_its_streams_and_they_for_it() {
    on_gpus(2).launch(|worker| {
        let (rank, gate) = (Rank::join(worker), Rank::join(worker));
        let [first, second] = [1, 1].map(|value| Buffer::new(&rank.device, &integers(value)));
        let (leading, other) = (new_stream(), rank.device.stream);
        let both = || {
            group(|| {
                double(&first, rank.comm, leading);
                double(&second, rank.comm, other);
            })
        };
        // Rank 0's group may not start until an earlier call on its second stream has run.
        if worker.index == 0 {
            double(&second, gate.comm, other);
            both();
            assert_waits(leading);
            worker.barrier();
        } else {
            second.write(&integers(2));
            let twin = Buffer::new(&rank.device, &integers(1));
            both();
            worker.barrier();
            double(&twin, gate.comm, new_stream());
        }
        assert!(second.read() == integers(4) && first.read() == integers(2));

        // Nor may the second stream run ahead of the group.
        if worker.index == 1 {
            worker.barrier();
        }
        both();
        if worker.index == 0 {
            assert_waits(other);
            worker.barrier();
        }
        assert!(second.read() == integers(8));
        [rank, gate].into_iter().for_each(Rank::destroy);
    });
}

#[test]
fn ranks_of_one_gpu_may_all_name_the_default_stream() {
    on_gpus(1).launch(|_| {
        let mut ranks = init_all(4);
        ranks.iter_mut().for_each(|rank| rank.device.stream = null_mut());
        for count in [3, 100_000] {
            let calls: Vec<_> = ranks.iter().map(|rank| floats(count).prepare(rank)).collect();
            group(|| calls.iter().for_each(Call::issue));
            calls.into_iter().for_each(Call::check);
        }
        ranks.into_iter().for_each(Rank::destroy);
    });
}

#[test]
fn communicators_come_and_go_while_another_waits() {
    on_gpus(2).launch(|worker| {
        let rank = Rank::join(worker);
        let call = floats(100).prepare(&rank);
        if worker.index == 0 {
            call.issue();
        }
        // Loading or freeing anything here would wait for rank 0's kernel.
        for _ in 0..2 {
            Rank::join(worker).destroy();
        }
        worker.barrier();
        if worker.index == 1 {
            call.issue();
        }
        call.check();
        rank.destroy();
    });
}

#[test]
fn a_rank_is_refused_a_place_behind_a_neighbour_that_waits_for_it() {
    on_gpus(2).gpus(1).threads(true).launch(|worker| {
        let (rank, own) = (Rank::join(worker), worker.device.stream);
        let mut blocking = null_mut();
        cuda!(cuStreamCreate(&mut blocking, 0));
        let firsts = worker.exchange(&(own as usize).to_ne_bytes()).swap_remove(0);
        let firsts = usize::from_ne_bytes(firsts.try_into().unwrap()) as Stream;
        for streams in [[firsts; 2], [null_mut(); 2], [null_mut(), blocking]] {
            let buffer = Buffer::new(&rank.device, &integers(1));
            worker.barrier();
            if worker.index == 0 {
                double(&buffer, rank.comm, streams[0]);
            }
            worker.barrier();
            if worker.index == 1 {
                let code = try_double(&buffer, rank.comm, streams[1]);
                assert_failure(code, INVALID_USAGE, &["behind rank 0", "stream of its own"]);
                double(&buffer, rank.comm, own);
            }
            cuda!(cuStreamSynchronize(streams[0]));
            assert!(buffer.read() == integers(2));
        }
        rank.destroy();
    });
}

#[test]
fn a_bad_stream_enqueues_nothing_and_leaves_the_communicator_usable() {
    // A real driver may crash on a stale handle.
    if !is_simulated() {
        return;
    }
    on_gpus(1).gpus(2).launch(|_| {
        let (ranks, stale) = (init_all(2), new_stream());
        cuda!(cuStreamDestroy_v2(stale));
        let buffers: Vec<_> = ranks.iter().map(|r| Buffer::new(&r.device, &integers(1))).collect();
        let both = |second: Stream| {
            ok!(ncclGroupStart());
            double(&buffers[0], ranks[0].comm, ranks[0].device.stream);
            double(&buffers[1], ranks[1].comm, second);
            call!(ncclGroupEnd())
        };
        for bad in [stale, ranks[0].device.stream] {
            assert_ne!(try_double(&buffers[1], ranks[1].comm, bad), SUCCESS);
            assert_ne!(both(bad), SUCCESS);
        }
        assert_success(both(ranks[1].device.stream), "the group");
        assert!(buffers.iter().all(|buffer| buffer.read() == integers(2)));
        ranks.into_iter().for_each(Rank::destroy);
    });
}
