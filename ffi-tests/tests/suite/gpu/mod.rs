//! What only the CUDA executor has.

mod abort;
mod arithmetic;
mod contexts;
mod counts;
mod drivers;
mod faults;
mod forms;
mod freed;
mod gpudirect;
pub mod graphs;
mod holding;
mod launches;
mod links;
mod network;
mod numbering;
mod nvls;
mod ordering;
mod planned;
mod plans;
mod rails;
pub mod registered;
mod sharing;
mod shots;
mod staged;
mod steps;
mod streams;
mod suspension;
mod topology;
mod windows;

use std::ffi::CString;
use std::ptr::null;
use std::thread;
use std::time::Duration;

use oxccl_ffi_tests::api::*;
use oxccl_ffi_tests::*;

const PROTOCOLS: [&str; 3] = ["Simple", "LL", "LL128"];

fn on_gpus(ranks: usize) -> Job {
    Job::new(Executor::Cuda, ranks)
}

/// Whether a test may choose its machine. If not, says that it is skipped.
pub fn is_simulated() -> bool {
    let simulated = std::env::var_os("OXCCL_TEST_HARDWARE").is_none();
    if !simulated {
        skip("it needs a machine of its own choosing");
    }
    simulated
}

fn floats(count: usize) -> Case {
    Case { count, ..Case::new(Collective::AllReduce) }
}

/// Asserts that the stream stays busy for long enough to have run anything that does not wait.
#[track_caller]
fn assert_waits(stream: Stream) {
    thread::sleep(Duration::from_millis(150));
    // SAFETY: a live stream.
    assert_eq!(unsafe { (cuda::driver().cuStreamQuery)(stream) }, cuda::NOT_READY);
}

#[track_caller]
fn assert_soon(holds: impl Fn() -> bool) {
    let after_a_nap = |_| {
        thread::sleep(Duration::from_millis(10));
        holds()
    };
    assert!((0..2000).any(after_a_nap));
}

fn free_bytes() -> usize {
    let (mut free, mut total) = (0, 0);
    cuda!(cuMemGetInfo_v2(&mut free, &mut total));
    free
}

fn new_stream() -> Stream {
    let mut stream = std::ptr::null_mut();
    cuda!(cuStreamCreate(&mut stream, cuda::STREAM_NON_BLOCKING));
    stream
}

/// Doubles the 256 integers in `buffer`, which are the same on both ranks.
fn try_double(buffer: &Buffer, comm: Comm, stream: Stream) -> Code {
    call!(ncclAllReduce(buffer.at(0), buffer.at(0), 256, Type::U32 as i32, 0, comm, stream))
}

#[track_caller]
fn double(buffer: &Buffer, comm: Comm, stream: Stream) {
    assert_success(try_double(buffer, comm, stream), "an all-reduce");
}

fn integers(value: u64) -> Vec<u8> {
    Type::U32.pack([value; 256])
}

/// `ranks` ranks of one communicator for this thread to drive, each with a stream of its own.
fn init_all(ranks: usize) -> Vec<Rank> {
    let devices: Vec<_> = (0..ranks).map(|at| Device::open(Executor::Cuda, at, ranks)).collect();
    let ordinals: Vec<_> = devices.iter().map(|device| device.ordinal as i32).collect();
    let mut comms = vec![std::ptr::null_mut(); ranks];
    ok!(ncclCommInitAll(comms.as_mut_ptr(), ranks as i32, ordinals.as_ptr()));
    (0..ranks)
        .map(|index| Rank { index, ranks, comm: comms[index], device: devices[index] })
        .collect()
}

/// An all-to-all among two ranks, in which each of `blocks` blocks has a channel of its own and
/// exchanges `chunks` chunks one by one. It ends with a [`bounce`].
fn all_to_all_plan(protocol: &str, blocks: usize, chunks: usize) -> String {
    let segment = blocks * chunks;
    let mut xml = format!(
        r#"<algo name="test" coll="alltoall" inplace="0" proto="{protocol}" nchannels="{blocks}"
           nchunksperloop="{}" ngpus="2">"#,
        2 * segment
    );
    for (rank, peer) in [(0, 1), (1, 0)] {
        xml += &format!(r#"<gpu id="{rank}" i_chunks="0" o_chunks="0" s_chunks="1">"#);
        for block in 0..blocks {
            xml += &format!(r#"<tb id="{block}" send="{peer}" recv="{peer}" chan="{block}">"#);
            let steps = (block * chunks..(block + 1) * chunks).flat_map(|chunk| {
                [("s", peer), ("cpy", rank), ("r", peer)]
                    .map(|(kind, at)| (kind, at * segment + chunk))
            });
            for (index, (kind, chunk)) in steps.enumerate() {
                xml += &format!(
                    r#"<step s="{index}" type="{kind}" srcbuf="i" srcoff="{chunk}" dstbuf="o"
                       dstoff="{chunk}" cnt="1" depid="-1" deps="-1" hasdep="0"/>"#
                );
            }
            if block == 0 {
                xml += &bounce(peer * segment, 0);
            }
            xml += "</tb>";
        }
        xml += "</gpu>";
    }
    xml + "</algo>"
}

/// Two steps that send an output chunk back, and drop the peer's into scratch. A plan that relays
/// anything always runs as steps, and one block that does more keeps instances from being joined.
fn bounce(output: usize, scratch: usize) -> String {
    let places = format!(r#"srcbuf="o" srcoff="{output}" dstbuf="s" dstoff="{scratch}""#);
    ["s", "r"].map(|kind| format!(r#"<step type="{kind}" {places}/>"#)).concat()
}

fn all_to_all(count: usize) -> Case {
    Case { count, ..Case::new(Collective::AllToAll) }
}

fn load_plan(path: &str) -> i32 {
    let (path, mut handle) = (CString::new(path).unwrap(), -1);
    ok!(mscclLoadAlgo(path.as_ptr(), &mut handle, 0));
    handle
}

/// Issues `call`, which is over `count` floats, through a loaded plan.
fn run_plan(handle: i32, call: &Call, count: usize, rank: &Rank) -> Code {
    run_plan_on(handle, [call.send, call.recv], count, rank)
}

fn run_plan_on(handle: i32, [send, recv]: [Address; 2], count: usize, rank: &Rank) -> Code {
    let (kind, comm, stream, none) = (Type::F32 as i32, rank.comm, rank.device.stream, null());
    call!(mscclRunAlgo(
        send, none, none, recv, none, none, count, kind, 0, 0, 0, handle, comm, stream
    ))
}
