//! The call that is measured, its inputs, and the results that they must give.

use std::fmt;
use std::str::FromStr;

use oxccl::arithmetic::DataType;
use oxccl::host::reduce::encode;
use oxccl_plan::{Collective, Shape};

/// Inputs repeat after this many elements. It is prime, so that misplaced data does not line up.
const PERIOD: usize = 1021;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Collective(Collective),
    /// Each rank sends to the next.
    SendRecv,
}

impl FromStr for Operation {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            _ if text.replace(['_', '-'], "").eq_ignore_ascii_case("sendrecv") => {
                Ok(Self::SendRecv)
            }
            Ok(Collective::Custom) => Err("a custom plan has no known result to check"),
            Ok(collective) => Ok(Self::Collective(collective)),
            Err(_) => Err("expected allreduce, allgather, reducescatter, alltoall, broadcast, \
                           reduce, gather, scatter or sendrecv"),
        }
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Collective(collective) => collective.fmt(f),
            Self::SendRecv => f.pad("sendrecv"),
        }
    }
}

/// Reductions are sums.
pub struct Workload {
    pub operation: Operation,
    pub data_type: DataType,
    pub ranks: u32,
    pub root: u32,
    /// The call's `count`; never zero.
    pub count: usize,
}

impl Workload {
    /// The largest call whose largest buffer fits in `bytes`, or else the smallest.
    pub fn new(
        operation: Operation,
        data_type: DataType,
        ranks: u32,
        root: u32,
        bytes: u64,
    ) -> Self {
        let one = Self { operation, data_type, ranks, root, count: 1 };
        Self { count: (bytes as usize / one.bytes()).max(1), ..one }
    }

    /// The size of the largest buffer.
    pub fn bytes(&self) -> usize {
        let (input, output) = self.buffer_bytes();
        input.max(output)
    }

    /// The sizes of the input and the output, on a rank that uses both.
    pub fn buffer_bytes(&self) -> (usize, usize) {
        self.in_bytes(self.shape().map_or((1, 1), |shape| shape.segments(self.root)))
    }

    /// Where the input and the output start in their common buffer, if they can share one.
    pub fn in_place_offsets(&self, rank: u32) -> Option<(usize, usize)> {
        Some(self.in_bytes(self.shape()?.in_place_offsets(rank)))
    }

    pub fn reduces(&self) -> bool {
        self.shape().is_some_and(|shape| shape.collective.reduces())
    }

    pub fn is_rooted(&self) -> bool {
        self.shape().is_some_and(|shape| shape.collective.is_rooted())
    }

    /// What nccl-tests multiplies the algorithm's bandwidth by, to get that of the busiest link.
    pub fn bus_factor(&self) -> f64 {
        let others = f64::from(self.ranks - 1) / f64::from(self.ranks);
        match self.operation {
            Operation::Collective(Collective::AllReduce) => 2.0 * others,
            Operation::Collective(Collective::Broadcast | Collective::Reduce)
            | Operation::SendRecv => 1.0,
            Operation::Collective(_) => others,
        }
    }

    pub fn fill_input(&self, rank: u32, input: &mut [u8]) {
        let period = self.period(0, input.len(), |index| self.input(rank, index));
        for part in input.chunks_mut(period.len()) {
            part.copy_from_slice(&period[..part.len()]);
        }
    }

    pub fn count_wrong(&self, rank: u32, output: &[u8]) -> u64 {
        use Collective::*;

        let size = self.data_type.bytes();
        let (all, ours) = (0..self.ranks, rank as usize * self.count);
        let only = |source| source..source + 1;
        let mut wrong = 0;
        for (segment, actual) in (0..).zip(output.chunks(self.count * size)) {
            let (sources, start) = match self.operation {
                Operation::Collective(Reduce | Gather) if rank != self.root => return 0,
                Operation::Collective(AllReduce | Reduce | Custom) => (all.clone(), 0),
                Operation::Collective(ReduceScatter) => (all.clone(), ours),
                Operation::Collective(AllGather | Gather) => (only(segment), 0),
                Operation::Collective(AllToAll) => (only(segment), ours),
                Operation::Collective(Broadcast) => (only(self.root), 0),
                Operation::Collective(Scatter) => (only(self.root), ours),
                Operation::SendRecv => (only((rank + self.ranks - 1) % self.ranks), 0),
            };
            let sum = |index| sources.clone().map(|source| self.input(source, index)).sum();
            let expected = self.period(start, actual.len(), sum);
            for part in actual.chunks(expected.len()).filter(|part| !expected.starts_with(part)) {
                let elements = part.chunks(size).zip(expected.chunks(size));
                wrong += elements.filter(|(actual, expected)| actual != expected).count() as u64;
            }
        }
        wrong
    }

    /// A whole number, so small that every partial sum over the ranks is exact.
    fn input(&self, rank: u32, index: usize) -> u64 {
        let exact: u64 = match self.data_type {
            DataType::F8E5M2 => 8,
            DataType::F8E4M3 => 16,
            DataType::I8 | DataType::U8 => 127,
            DataType::Bf16 => 256,
            DataType::F16 => 2048,
            _ => 1 << 24,
        };
        let (rank, index, ranks) = (u64::from(rank), index as u64, u64::from(self.ranks));
        // With more ranks than the type can count, they take turns to contribute.
        let terms = if self.reduces() { ranks.min(exact / 2) } else { 1 };
        if self.reduces() && (rank + index) % ranks >= terms {
            return 0;
        }
        let seed = (rank << 16 | index).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        1 + ((seed ^ seed >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) % (exact / terms)
    }

    /// One period of `value` from the element `start`, or `bytes` of it if that is less.
    fn period(&self, start: usize, bytes: usize, value: impl Fn(usize) -> u64) -> Vec<u8> {
        let size = self.data_type.bytes();
        let bits = |index| encode(self.data_type, value(index % PERIOD) as f64).to_le_bytes();
        let indices = start..start + PERIOD.min(bytes / size);
        indices.flat_map(|index| bits(index).into_iter().take(size)).collect()
    }

    fn shape(&self) -> Option<Shape> {
        let Operation::Collective(collective) = self.operation else { return None };
        Some(Shape { collective, ranks: self.ranks, chunks_per_segment: 1, root: self.root })
    }

    fn in_bytes(&self, (input, output): (u32, u32)) -> (usize, usize) {
        let segment = self.count * self.data_type.bytes();
        (input as usize * segment, output as usize * segment)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_check_counts_each_wrong_element() {
        let workload = Workload::new("all_reduce".parse().unwrap(), DataType::U8, 3, 0, 5000);
        let inputs = [0, 1, 2].map(|rank| {
            let mut input = vec![0; 5000];
            workload.fill_input(rank, &mut input);
            input
        });
        let sum_of = |ranks: &[usize]| -> Vec<u8> {
            (0..5000).map(|at| ranks.iter().map(|&rank| inputs[rank][at]).sum()).collect()
        };
        let mut output = sum_of(&[0, 1, 2]);
        assert_eq!(workload.count_wrong(1, &output), 0);
        output[0] += 1;
        output[4999] += 1;
        assert_eq!(workload.count_wrong(1, &output), 2);
        assert_eq!(workload.count_wrong(1, &sum_of(&[0, 2])), 5000);
        assert!(workload.count_wrong(1, &sum_of(&[0, 2, 2])) > 4500);
    }
}
