//! Sends and receives that are posted, and then tested or waited for.

use std::ptr::null_mut;
use std::thread;
use std::time::Duration;

use oxccl_ffi_tests::api::*;
use oxccl_ffi_tests::*;

const ANY: i32 = -1;
/// No link holds so many bytes, nor do a socket's buffers beside it.
const LARGE: usize = 24 << 20;

fn send(comm: Comm, data: &[u8], to: i32, tag: i64) -> u64 {
    let mut request = 0;
    ok!(oxcclPostSend(data.as_ptr(), data.len(), 0, to, tag, comm, &mut request));
    request
}

fn receive(comm: Comm, room: &mut [u8], from: i32, tag: i64) -> u64 {
    let mut request = 0;
    ok!(oxcclPostRecv(room.as_mut_ptr(), room.len(), 0, from, tag, comm, &mut request));
    request
}

fn try_wait(comm: Comm, mut request: u64, seconds: f64) -> Code {
    let code = call!(oxcclRequestWait(comm, &mut request, seconds, null_mut(), null_mut()));
    assert_eq!(request != 0, code == IN_PROGRESS);
    code
}

/// Gives the other rank and the length.
fn wait(comm: Comm, mut request: u64) -> (i32, usize) {
    let (mut peer, mut bytes) = (-1, usize::MAX);
    ok!(oxcclRequestWait(comm, &mut request, -1.0, &mut peer, &mut bytes));
    (peer, bytes)
}

/// Ranks that lie opposite each other exchange messages, and leave a receive that gets none.
pub fn exchange_across(rank: &Rank) {
    let (comm, other) = (rank.comm, ((rank.index + rank.ranks / 2) % rank.ranks) as i32);
    let unmatched = receive(comm, &mut [], ANY, 1);
    for bytes in [3, 3 << 20] {
        let (data, mut room) = (vec![rank.index as u8; bytes], vec![9; bytes]);
        let posted = [send(comm, &data, other, 0), receive(comm, &mut room, other, 0)];
        assert_eq!(posted.map(|request| wait(comm, request)), [(other, bytes); 2]);
        assert!(room == vec![other as u8; bytes]);
    }
    assert_eq!(try_wait(comm, unmatched, 0.0), IN_PROGRESS);
    ok!(oxcclBarrier(comm, rank.device.stream));
}

/// Ranks 0 and 1 share a host, and rank 2 is across the network.
fn on_two_hosts() -> Job {
    Job::new(Executor::Host, 3).hosts(&[2, 1])
}

#[test]
fn messages_match_by_tag_and_move_while_their_ranks_do_something_else() {
    on_two_hosts().launch(|worker| {
        let rank = Rank::join(worker);
        let (own, comm) = (rank.index as i32, rank.comm);
        let (right, left) = ((own + 1) % 3, (own + 2) % 3);
        let of = |rank: i32| {
            Vec::from_iter((0..251).map(|byte: u8| byte ^ rank as u8)).repeat(LARGE / 251)
        };

        // The receiver asks for the last message first, and the sender calls nothing meanwhile.
        let (large, mut room, mut small) = (of(own), vec![0; LARGE], [9; 4]);
        let messages: [(&[u8], _); 4] = [(&large, 1), (&[1], -2), (&[], -2), (&[3, 3], i64::MAX)];
        let sends = messages.map(|(data, tag)| send(comm, data, right, tag));
        for turn in 0..3 {
            if turn == own {
                assert_eq!(wait(comm, receive(comm, &mut small, ANY, i64::MAX)), (left, 2));
                assert_eq!(wait(comm, receive(comm, &mut small, left, -2)), (left, 1));
                assert_eq!(wait(comm, receive(comm, &mut small, left, -2)), (left, 0));
                assert_eq!(wait(comm, receive(comm, &mut room, left, 1)), (left, large.len()));
                assert!(small == [1, 3, 9, 9] && room.starts_with(&of(left)));
            }
            worker.barrier();
        }
        assert_eq!(sends.map(|send| wait(comm, send).0), [right; 4]);

        // Here it is the receiver that is busy, in a collective.
        room.fill(0);
        let posted = receive(comm, &mut room, right, 0);
        assert_eq!(try_wait(comm, posted, 0.0), IN_PROGRESS);
        assert_eq!(try_wait(comm, posted, 0.01), IN_PROGRESS);
        ok!(oxcclBarrier(comm, rank.device.stream));
        for turn in 0..3 {
            if turn == own {
                wait(comm, send(comm, &large, left, 0));
            }
            ok!(oxcclBarrier(comm, rank.device.stream));
        }
        wait(comm, posted);
        assert!(room.starts_with(&of(right)));

        // A message that does not fit costs its own receive, and no other.
        for to in [right, own] {
            [[1; 2], [2; 2]].iter().for_each(|data| _ = wait(comm, send(comm, data, to, 5)));
        }
        for from in [left, own] {
            let code = try_wait(comm, receive(comm, &mut small[..1], from, 5), -1.0);
            assert_failure(code, INVALID_ARGUMENT, &["sent 2 bytes with tag 5", "room for 1"]);
            wait(comm, receive(comm, &mut small, from, 5));
            assert_eq!(small, [2, 2, 9, 9]);
        }
        assert_failure(try_wait(comm, posted, 0.0), INVALID_ARGUMENT, &["has no request"]);
        ok!(ncclCommDestroy(comm));
    });
}

#[test]
fn a_request_that_no_peer_can_complete_fails_alone() {
    on_two_hosts().launch(|worker| {
        let (rank, mut byte, large) = (Rank::join(worker), [0], vec![7; LARGE]);
        let comm = rank.comm;
        if rank.index > 0 {
            // One refusal is made good, and the other is not.
            for tag in [1, 2] {
                let code = call!(oxcclPostSend(null_mut(), 1, 0, 0, tag, comm, &mut 0));
                assert_failure(code, INVALID_ARGUMENT, &["null pointer"]);
            }
            wait(comm, send(comm, &[1], 0, 1));
            worker.barrier();
            // Destroying the communicator lets this finish.
            send(comm, &large, 0, 3);
            return ok!(ncclCommDestroy(comm));
        }
        [1, 2].iter().for_each(|&peer| _ = wait(comm, receive(comm, &mut byte, peer, 1)));
        let (repeated, refused) = (receive(comm, &mut [], 1, 1), receive(comm, &mut [], ANY, 2));
        assert_failure(
            try_wait(comm, refused, -1.0),
            REMOTE_ERROR,
            &["refused send", "null pointer"],
        );
        assert_eq!(try_wait(comm, repeated, 0.1), IN_PROGRESS);
        worker.barrier();
        assert_failure(try_wait(comm, repeated, -1.0), REMOTE_ERROR, &["rank 1 has left"]);
        assert_failure(
            try_wait(comm, send(comm, &[1], 1, 0), -1.0),
            REMOTE_ERROR,
            &["rank 1 has left"],
        );
        for peer in [2, 1] {
            let mut room = vec![0; LARGE];
            wait(comm, receive(comm, &mut room, peer, 3));
            assert!(room == large);
        }
        assert_eq!(try_wait(comm, receive(comm, &mut byte, ANY, 0), -1.0), REMOTE_ERROR);
        ok!(ncclCommDestroy(comm));
    });
}

#[test]
fn ranks_that_end_do_not_wait_for_each_other_to_receive() {
    on_two_hosts().launch(|worker| {
        let (rank, large) = (Rank::join(worker), vec![7; LARGE]);
        let (comm, right) = (rank.comm, (rank.index as i32 + 1) % 3);
        let unreceived = send(comm, &large, right, 0);
        ok!(ncclCommFinalize(comm));
        assert_eq!(try_wait(comm, unreceived, 0.0), REMOTE_ERROR);
        worker.barrier();
        ok!(ncclCommDestroy(comm));
    });
}

#[test]
fn threads_wait_side_by_side_and_an_abort_ends_their_waits() {
    Job::new(Executor::Host, 2).launch(|worker| {
        let rank = Rank::join(worker);
        let (other, comm, handle) = (1 - rank.index as i32, rank.comm, rank.comm as usize);
        thread::scope(|scope| {
            for tag in 0..3 {
                scope.spawn(move || {
                    let (comm, mut byte) = (handle as Comm, [0]);
                    for round in 0..100 {
                        let data = [round + tag as u8];
                        let sent = send(comm, &data, other, tag);
                        wait(comm, receive(comm, &mut byte, other, tag));
                        assert_eq!((byte, wait(comm, sent)), (data, (other, 1)));
                    }
                });
            }
        });
        let mut rooms = [[0]; 2];
        if rank.index == 0 {
            let posted = rooms.each_mut().map(|room| receive(comm, room, other, 0));
            thread::scope(|scope| {
                for mut request in posted {
                    scope.spawn(move || {
                        let (peer, bytes) = (null_mut(), null_mut());
                        let code = call!(oxcclRequestWait(
                            handle as Comm,
                            &mut request,
                            -1.0,
                            peer,
                            bytes
                        ));
                        assert!(code != SUCCESS && last_error().contains("aborted"));
                    });
                }
                thread::sleep(Duration::from_millis(100));
                ok!(ncclCommAbort(comm));
            });
        }
        worker.barrier();
        if rank.index == 1 {
            try_wait(comm, send(comm, &[1], other, 0), -1.0);
            ok!(ncclCommAbort(comm));
        }
        worker.barrier();
        assert_eq!(rooms, [[0]; 2]);
    });
}
