//! What `oxccl.h` adds to NCCL.

mod chunked;
mod communicators;
mod exchanges;
mod reductions;
mod refusals;
mod table;

use std::ffi::c_int;

use fastrand::Rng;
use oxccl_ffi_tests::api::*;
use oxccl_ffi_tests::*;

const I32: c_int = Type::I32 as c_int;
const SUM: c_int = Op::Sum as c_int;
const GUARD: u8 = 0xa5;

/// A tensor's memory, with guard bytes before it and nothing accessible after.
struct Tensor {
    buffer: Buffer,
    offset: usize,
}

impl Tensor {
    fn new(rank: &Rank, offset: usize, contents: &[u8]) -> Self {
        let all = [&vec![GUARD; offset], contents].concat();
        Self { buffer: Buffer::new(&rank.device, &all), offset }
    }

    fn blank(rank: &Rank, offset: usize, bytes: usize) -> Self {
        Self::new(rank, offset, &vec![!GUARD; bytes])
    }

    fn of(rank: &Rank, values: &[i32]) -> Self {
        Self::new(rank, 0, &bytes_of(values))
    }

    fn address(&self) -> Address {
        self.buffer.at(self.offset)
    }

    fn read(&self) -> Vec<u8> {
        let mut all = self.buffer.read();
        assert!(all.drain(..self.offset).all(|byte| byte == GUARD), "a guard was overwritten");
        all
    }

    fn values(&self) -> Vec<i32> {
        self.read().chunks(4).map(|bytes| i32::from_ne_bytes(bytes.try_into().unwrap())).collect()
    }

    #[track_caller]
    fn check(&self, expected: &[u8], case: &dyn std::fmt::Debug) {
        let found = self.read();
        assert_eq!(found.len(), expected.len(), "{case:?}");
        let wrong = found.iter().zip(expected).position(|(found, expected)| found != expected);
        assert_eq!(wrong, None, "a byte is wrong in {case:?}");
    }
}

fn bytes_of(values: &[i32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_ne_bytes()).collect()
}

fn random_bytes(rng: &mut Rng, bytes: usize) -> Vec<u8> {
    let mut contents = vec![0; bytes];
    rng.fill(&mut contents);
    contents
}

/// One rank's arguments of a halo exchange.
#[derive(Clone, Copy, Debug)]
struct Halo {
    shape: [usize; 4],
    send_ranks: [c_int; 8],
    receive_ranks: [c_int; 8],
    send_widths: [usize; 4],
    receive_widths: [usize; 4],
}

impl Halo {
    fn symmetric(shape: [usize; 4], ranks: [c_int; 8], widths: [usize; 4]) -> Self {
        Self {
            shape,
            send_ranks: ranks,
            receive_ranks: ranks,
            send_widths: widths,
            receive_widths: widths,
        }
    }

    fn call(&self, rank: &Rank, input: Address, output: Address, data_type: Type) -> Code {
        let Self { shape, send_ranks, receive_ranks, send_widths, receive_widths } = self;
        call!(oxcclHaloExchange(
            input,
            output,
            shape.as_ptr(),
            data_type as c_int,
            send_ranks.as_ptr(),
            receive_ranks.as_ptr(),
            send_widths.as_ptr(),
            receive_widths.as_ptr(),
            rank.comm,
            rank.device.stream,
        ))
    }
}

/// Each is a rank, a buffer and a count.
fn neighbour_exchange(
    rank: &Rank,
    sides: [&[(c_int, Address, usize)]; 2],
    data_type: Type,
) -> Code {
    let [sends, receives] =
        sides.map(|side| side.iter().copied().collect::<(Vec<_>, Vec<_>, Vec<_>)>());
    call!(oxcclNeighborExchange(
        sends.0.len() as c_int,
        sends.0.as_ptr(),
        sends.1.as_ptr(),
        sends.2.as_ptr(),
        receives.0.len() as c_int,
        receives.0.as_ptr(),
        receives.1.as_ptr(),
        receives.2.as_ptr(),
        data_type as c_int,
        rank.comm,
        rank.device.stream,
    ))
}

fn by_dimension(
    rank: &Rank,
    [input, output]: [Address; 2],
    shape: &[usize],
    [split, concatenate]: [c_int; 2],
    data_type: Type,
) -> Code {
    let (dimensions, shape, stream) = (shape.len() as c_int, shape.as_ptr(), rank.device.stream);
    let data_type = data_type as c_int;
    call!(oxcclAlltoAllByDim(
        input,
        output,
        dimensions,
        shape,
        split,
        concatenate,
        data_type,
        rank.comm,
        stream
    ))
}

/// Shows that the communicator still works.
fn sum_ones(rank: &Rank) {
    let (one, stream) = (Tensor::of(rank, &[1]), rank.device.stream);
    ok!(ncclAllReduce(one.address(), one.address(), 1, I32, SUM, rank.comm, stream));
    assert_eq!(one.values(), [rank.ranks as i32]);
}
