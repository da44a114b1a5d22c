//! What the doctests of the Rust interface do not reach: GPUs, refusals and failing ranks.

use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use oxccl::{Code, Communicator, Cuda, DeviceBuffer, Element, Halo, Host, Op, Result, UniqueId};
use oxccl_ffi_tests::{Buffer, Executor, Job, cuda};

#[track_caller]
fn assert_refused<T>(outcome: Result<T>, sentence: &str) {
    let error = outcome.err().expect("the call succeeded");
    assert_eq!((error.code(), error.to_string().as_str()), (Code::InvalidArgument, sentence));
}

/// Runs `body` in a process of its own, under a deadline.
fn in_a_job(executor: Executor, body: impl Fn() + Sync) {
    Job::new(executor, 1).gpus(2).launch(|_| body());
}

#[test]
fn every_kind_of_call_runs_on_gpus() {
    let body = |comm: &mut Communicator<Cuda>| {
        let (rank, other) = (comm.rank(), 1 - comm.rank());
        let upload = |values: &[i32]| DeviceBuffer::from_slice(Cuda(rank), values);
        let input = upload(&[1, 2, 3, 4].map(|value| value + 10 * rank as i32))?;
        let (mut output, mut wide) = (upload(&[0; 4])?, upload(&[-1; 8])?);

        comm.all_reduce(&input, &mut output, Op::Sum)?;
        assert_eq!(output.to_vec()?, [12, 14, 16, 18]);
        comm.neighbor_exchange(&[(other, &input)], &mut [(other, &mut output)])?;
        assert_eq!(output.to_vec()?, [[11, 12, 13, 14], [1, 2, 3, 4]][rank]);
        comm.tree_broadcast(&mut output, 1, 2)?;
        assert_eq!(output.to_vec()?, [1, 2, 3, 4]);
        assert_eq!(comm.all_to_all_by_dim(&input, &mut output, &[2, 2], 1, 0)?, [4, 1]);
        assert_eq!(output.to_vec()?, [[1, 3, 11, 13], [2, 4, 12, 14]][rank]);
        let mut chunks = 0;
        comm.chunked_all_reduce(&mut output, &[4], Op::BitXor, 8, |now| chunks = now.done_chunks)?;
        assert_eq!((output.to_vec()?, chunks), (vec![3, 7, 7, 3], 4));

        let mut ranks = [None; 8];
        ranks[[2, 6][rank]] = Some(other);
        let widths = [0, 0, 1, 1];
        let halo =
            Halo { send_ranks: ranks, recv_ranks: ranks, send_widths: widths, recv_widths: widths };
        comm.halo_exchange(&input, &mut wide, [1, 1, 2, 2], &halo)?;
        assert_eq!(
            wide.to_vec()?,
            [[0, 1, 2, 11, 0, 3, 4, 13], [2, 11, 12, 0, 4, 13, 14, 0]][rank]
        );

        // SAFETY: the first half of a buffer that nothing else uses meanwhile.
        let mut half = unsafe { DeviceBuffer::from_raw_parts(Cuda(rank), output.as_ptr(), 2) }?;
        comm.all_reduce_in_place(&mut half, Op::Prod)?;
        drop(half);
        assert_eq!(output.to_vec()?, [9, 49, 7, 3]);

        let mut foreign = DeviceBuffer::from_slice(Cuda(other), &[0_u8])?;
        let sentence = format!("the input is on GPU {other}, and the communicator on GPU {rank}");
        assert_refused(comm.all_reduce_in_place(&mut foreign, Op::Sum), &sentence);
        comm.barrier()
    };
    in_a_job(Executor::Cuda, || drop(Communicator::in_threads([Cuda(0), Cuda(1)], body).unwrap()));
}

/// The call is held up before its launch for 2 s, as another communicator's memory is being freed.
#[test]
fn a_call_that_launches_after_its_abort_leaves_the_buffers_alone() {
    static GATE: Barrier = Barrier::new(2);
    extern "C" fn wait_at_gate(_: usize) {
        GATE.wait();
    }
    Job::new(Executor::Cuda, 1).launch(|worker| {
        let join = |_| Communicator::join(Cuda(0), &UniqueId::new().unwrap(), 0, 1).unwrap();
        let [ended, mut comm] = std::array::from_fn(join);
        let (handle, input) = (comm.abort_handle(), DeviceBuffer::from_slice(Cuda(0), &[1_u8; 16]));
        let output = Buffer::new(&worker.device, &[0; 16]);
        // SAFETY: the buffer outlives the call.
        let lent = unsafe { DeviceBuffer::from_raw_parts(Cuda(0), output.at(0), 16) };
        let (input, mut lent) = (input.unwrap(), lent.unwrap());
        // A rank that has been idle would read the host's halt word.
        comm.all_reduce(&input, &mut lent, Op::Sum).unwrap();
        let mut gated = std::ptr::null_mut();
        cuda!(cuStreamCreate(&mut gated, cuda::STREAM_NON_BLOCKING));
        cuda!(cuLaunchHostFunc(gated, wait_at_gate, 0));
        thread::scope(|scope| {
            scope.spawn(|| drop(ended));
            thread::sleep(Duration::from_millis(500));
            let caller = scope.spawn(|| comm.all_reduce(&input, &mut lent, Op::Sum));
            thread::sleep(Duration::from_millis(500));
            handle.abort();
            // SAFETY: within the buffer, which the abort has given back.
            unsafe { worker.device.write(output.at(0), &[9; 16]) };
            drop(caller.join().unwrap());
            GATE.wait();
        });
        // Dropping the communicator would also stop a kernel that is about to run.
        thread::sleep(Duration::from_millis(200));
        assert_eq!(output.read(), [9; 16]);
    });
}

#[test]
fn slices_of_the_wrong_length_are_refused() {
    let body = |comm: &mut Communicator| {
        let (input, mut output) = ([0_i32; 4], [0; 3]);
        let short = |needed: usize| format!("the output has 3 elements, and needs {needed}");
        assert_refused(comm.all_reduce(&input, &mut output, Op::Sum), &short(4));
        assert_refused(comm.all_gather(&input, &mut output), &short(8));
        assert_refused(comm.reduce_scatter(&input, &mut output, Op::Sum), &short(2));
        assert_refused(comm.all_to_all(&input, &mut output), &short(4));
        assert_refused(comm.gather(&input, &mut output, comm.rank()), &short(8));
        assert_refused(comm.scatter(&input, &mut output, comm.rank()), &short(2));
        assert_refused(comm.tree_reduce(&input, &mut output, Op::Sum, comm.rank(), 2), &short(4));
        assert_refused(comm.all_to_all_by_dim(&input, &mut output, &[2, 2], 0, 1), &short(4));
        let halo = Halo { recv_widths: [1, 0, 0, 0], ..Halo::default() };
        assert_refused(comm.halo_exchange(&input, &mut output, [1, 1, 2, 2], &halo), &short(6));
        let uneven = "the input's 3 elements cannot be split evenly among 2 ranks";
        assert_refused(comm.all_to_all(&input[..3], &mut output), uneven);
        assert_refused(comm.broadcast(&mut output, 2), "root 2 is not in the range 0 to 1");
        assert_refused(comm.send(&input, 1 << 32), "peer 4294967296 is not in the range 0 to 1");

        let own = &mut [0_u8; 4][comm.rank()..];
        let blame = ["rank 1 has a bad argument: ", ""][comm.rank()];
        let sentence = format!("{blame}the buffer has 3 elements, and needs 4");
        assert_refused(comm.chunked_broadcast(own, &[4], 0, 64, |_| ()), &sentence);

        comm.all_reduce::<f32>(&[], &mut [], Op::Sum)?;
        let mut halves = [half::bf16::ONE];
        comm.all_reduce_in_place(&mut halves, Op::Sum)?;
        assert_eq!(halves[0].to_f32(), 2.0);
        Ok(())
    };
    in_a_job(Executor::Host, || drop(Communicator::in_threads([Host; 2], body).unwrap()));
}

#[test]
fn types_of_one_size_are_told_apart() {
    fn call<T: Element>(comm: &mut Communicator, kind: usize, one: T) -> Result<()> {
        let (input, mut output) = ([one; 4], [one; 4]);
        match kind {
            0 => comm.broadcast(&mut output, 1),
            1 => comm.all_gather(&input[..2], &mut output),
            2 => comm.all_to_all_by_dim(&input, &mut output, &[2, 2], 1, 0).map(drop),
            _ if comm.rank() == 1 => comm.send(&input, 0),
            _ => comm.recv(&mut output, 1),
        }
    }
    in_a_job(Executor::Host, || {
        for kind in 0..4 {
            let outcomes = Communicator::in_threads([Host; 2], |comm| {
                Ok(if comm.rank() == 0 { call(comm, kind, 1_i32) } else { call(comm, kind, 1_f32) })
            });
            let error =
                outcomes.unwrap().remove(0).expect_err("rank 0 took a float for an integer");
            assert!(
                ["type", "differ"].iter().any(|word| error.to_string().contains(word)),
                "{error}"
            );
        }
    });
}

#[test]
fn a_thread_that_fails_ends_the_others_and_is_the_one_reported() {
    in_a_job(Executor::Host, || {
        let outcome = Communicator::in_threads([Host; 3], |comm| match comm.rank() {
            1 => comm.broadcast(&mut [0_u8], 9),
            _ => comm.barrier(),
        });
        assert_refused(outcome, "root 9 is not in the range 0 to 2");

        // Resuming runs no panic hook, which here would end the process.
        let body = |comm: &mut Communicator| match comm.rank() {
            2 => std::panic::resume_unwind(Box::new(7_u8)),
            _ => comm.barrier(),
        };
        let panic = std::panic::catch_unwind(|| Communicator::in_threads([Host; 3], body));
        assert_eq!(panic.unwrap_err().downcast_ref(), Some(&7_u8));
    });
}

#[test]
fn a_request_goes_on_once_it_is_dropped_and_checks_the_type() {
    let body = |comm: &mut Communicator| {
        let (own, other) = (comm.rank(), 1 - comm.rank());
        drop(comm.post_send(vec![own as u32; 1 << 20], other, 0)?);
        comm.barrier()?;
        let (data, from) = comm.post_recv(vec![9_u32; 1 << 21], Some(other), 0)?.wait()?;
        assert!(from == other && data == vec![other as u32; 1 << 20]);

        let mut receive = comm.post_recv(vec![0_f32], Some(own), 1)?;
        assert!(!receive.wait_for(Duration::ZERO)?);
        comm.post_send(vec![1_i32], own, 1)?.wait()?;
        let sentence =
            format!("rank {own} sent another type or label with tag 1 than the receive has");
        assert_refused(receive.wait(), &sentence);
        comm.barrier()
    };
    in_a_job(Executor::Host, || drop(Communicator::in_threads([Host; 2], body).unwrap()));
}

#[test]
fn a_forked_child_that_drops_a_communicator_leaves_it_to_its_parent() {
    in_a_job(Executor::Host, || {
        let comm = Communicator::join(Host, &UniqueId::new().unwrap(), 0, 1).unwrap();
        let receive = comm.post_recv(vec![0_u8], None, 0).unwrap();
        // SAFETY: the child only drops its copies, and ends.
        let child = unsafe { libc::fork() };
        if child == 0 {
            drop((receive, comm));
            // SAFETY: as above.
            unsafe { libc::_exit(0) }
        }
        let mut status = -1;
        // SAFETY: the pointer is to a local.
        unsafe { libc::waitpid(child, &mut status, 0) };
        assert_eq!(status, 0);
        comm.post_send(vec![7_u8], 0, 0).unwrap().wait().unwrap();
        assert_eq!(receive.wait().unwrap(), (vec![7], 0));
    });
}
