//! Has every rank sum and broadcast real data through the switch, and checks what each has got.

use half::{bf16, f16};

use super::{Voted, passed, vote};
use crate::base::error::{Result, fail};
use crate::control::Peers;
use crate::cuda::abi::{Address, PACK_BYTES, PROOF_ROWS, SwitchProof, WARP};
use crate::cuda::driver::device::Device;
use crate::cuda::driver::kernels::Kernels;
use crate::cuda::driver::stream::PrivateStream;

const ROW_BYTES: usize = WARP as usize * PACK_BYTES;
/// An area starts with the rank's inputs, and goes on with the results of each rank. Each take so much.
const SLOT_BYTES: usize = PROOF_ROWS * ROW_BYTES;

/// Collective. Takes the rank's own address of its area, and the multicast address.
pub fn prove(
    device: Device,
    kernels: &Kernels,
    [own, all]: [Address; 2],
    peers: &mut Peers,
) -> Voted<()> {
    let (rank, ranks) = (peers.rank() as usize, peers.ranks() as usize);
    let mut slots = rows(|element| term(rank, element));
    slots.resize((1 + ranks) * SLOT_BYTES, 0);
    let filled = PrivateStream::new(device).and_then(|private| {
        // SAFETY: the area is larger, and no job is using it.
        unsafe { private.stream.write(own, &slots) }.map(|()| private)
    });
    let private = passed!(vote(peers, filled));

    let proof = SwitchProof { inputs: all, results: all + ((1 + rank) * SLOT_BYTES) as u64 };
    // SAFETY: all ranks have bound their areas, and this slot of each is this rank's to write.
    let launched = unsafe { kernels.prove_switch(private.stream, proof) };
    passed!(vote(peers, launched.and_then(|()| private.stream.synchronize())));

    let read = private.stream.read(own, &mut slots);
    vote(peers, read.and_then(|()| check(&slots[SLOT_BYTES..], ranks)))
}

fn check(results: &[u8], ranks: usize) -> Result<()> {
    let sums = rows(|element| (0..ranks).map(|rank| term(rank, element)).sum());
    match results.chunks(SLOT_BYTES).position(|slot| slot != sums) {
        Some(rank) => fail!(System, "the switch gave wrong data for what rank {rank} summed"),
        None => Ok(()),
    }
}

/// No term is zero, and the sum of 16 is exact in any order and in every type.
fn term(rank: usize, element: usize) -> f32 {
    (1 + (element + rank * (element / 16 + 1)) % 16) as f32
}

/// Gives a row of f32, one of f16 and one of bf16.
fn rows(value: impl Fn(usize) -> f32) -> Vec<u8> {
    let values = |width| (0..ROW_BYTES / width).map(&value);
    (values(4).flat_map(f32::to_le_bytes))
        .chain(values(2).flat_map(|it| f16::from_f32(it).to_le_bytes()))
        .chain(values(2).flat_map(|it| bf16::from_f32(it).to_le_bytes()))
        .collect()
}
