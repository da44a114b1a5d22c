//! The call that is measured, its inputs, and the results that they must give.

use std::fmt;
use std::str::FromStr;

use oxccl::inspect::host::encode;
use oxccl_plan::DataType;
use oxccl_plan::{Collective, Shape};

use super::stated::Stated;

/// Inputs repeat after this many elements. It is prime, so that misplaced data does not line up.
const PERIOD: usize = 1021;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Collective(Collective),
    /// Each rank sends to the next.
    SendRecv,
}

impl Operation {
    /// What nccl-tests multiplies the algorithm's bandwidth by, to get that of the busiest link.
    pub fn bus_factor(self, ranks: u32) -> f64 {
        let others = f64::from(ranks - 1) / f64::from(ranks);
        match self {
            Self::Collective(Collective::AllReduce) => 2.0 * others,
            Self::Collective(Collective::Broadcast | Collective::Reduce | Collective::Custom)
            | Self::SendRecv => 1.0,
            Self::Collective(_) => others,
        }
    }
}

impl FromStr for Operation {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse() {
            _ if text.replace(['_', '-'], "").eq_ignore_ascii_case("sendrecv") => {
                Ok(Self::SendRecv)
            }
            Ok(collective) => Ok(Self::Collective(collective)),
            Err(_) => Err("expected allreduce, allgather, reducescatter, alltoall, broadcast, \
                           reduce, gather, scatter, sendrecv or custom"),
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

/// The buffers and arguments of one measured call. Reductions are sums.
pub struct Workload {
    pub operation: Operation,
    pub data_type: DataType,
    pub ranks: u32,
    pub root: u32,
    /// The call's `count`; never zero.
    pub count: usize,
    stated: Option<Stated>,
}

/// The type holds every whole number up to this.
pub fn exact_up_to(data_type: DataType) -> u64 {
    match data_type {
        DataType::F8E5M2 => 8,
        DataType::F8E4M3 => 16,
        DataType::I8 | DataType::U8 => 127,
        DataType::Bf16 => 256,
        DataType::F16 => 2048,
        _ => 1 << 24,
    }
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
        let one = Self { operation, data_type, ranks, root, count: 1, stated: None };
        Self { count: (bytes as usize / one.bytes()).max(1), ..one }
    }

    /// Holds a custom call to `stated`, and gives it whole chunks.
    pub fn expect(&mut self, stated: &Stated) {
        self.count = (self.count / stated.chunks).max(1) * stated.chunks;
        self.stated = Some(stated.clone());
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

    pub fn fill_input(&self, rank: u32, input: &mut [u8]) {
        let period = self.period(0, input.len(), |index| self.input(rank, index));
        for part in input.chunks_mut(period.len()) {
            part.copy_from_slice(&period[..part.len()]);
        }
    }

    pub fn count_wrong(&self, rank: u32, output: &[u8]) -> u64 {
        use Collective::*;

        if let Some(stated) = &self.stated {
            return self.count_wrong_by(stated, rank, output);
        }
        let size = self.data_type.bytes();
        let (all, ours) = (0..self.ranks, rank as usize * self.count);
        let only = |source| source..source + 1;
        let mut wrong = 0;
        for (segment, actual) in (0..).zip(output.chunks(self.count * size)) {
            let (sources, start) = match self.operation {
                Operation::Collective(Reduce | Gather) if rank != self.root => return 0,
                Operation::Collective(Custom) => unreachable!("its plan states its result"),
                Operation::Collective(AllReduce | Reduce) => (all.clone(), 0),
                Operation::Collective(ReduceScatter) => (all.clone(), ours),
                Operation::Collective(AllGather | Gather) => (only(segment), 0),
                Operation::Collective(AllToAll) => (only(segment), ours),
                Operation::Collective(Broadcast) => (only(self.root), 0),
                Operation::Collective(Scatter) => (only(self.root), ours),
                Operation::SendRecv => (only((rank + self.ranks - 1) % self.ranks), 0),
            };
            let sum = |index| sources.clone().map(|source| self.input(source, index)).sum();
            wrong += self.differences(actual, &self.period(start, actual.len(), sum));
        }
        wrong
    }

    fn count_wrong_by(&self, stated: &Stated, rank: u32, output: &[u8]) -> u64 {
        let elements = self.count / stated.chunks;
        let bytes = elements * self.data_type.bytes();
        let wrong_in = |(chunk, terms): (u32, Vec<(u32, u32)>)| {
            let sum = |at| {
                let index = |chunk| (chunk as usize * elements + at) % PERIOD;
                terms.iter().map(|&(rank, chunk)| self.input(rank, index(chunk))).sum()
            };
            self.differences(
                &output[chunk as usize * bytes..][..bytes],
                &self.period(0, bytes, sum),
            )
        };
        stated.outputs(rank).map(wrong_in).sum()
    }

    /// The elements in which `actual` is not `period` over and over.
    fn differences(&self, actual: &[u8], period: &[u8]) -> u64 {
        let size = self.data_type.bytes();
        let parts = actual.chunks(period.len()).filter(|part| !period.starts_with(part));
        let elements = parts.flat_map(|part| part.chunks(size).zip(period.chunks(size)));
        elements.filter(|(actual, expected)| actual != expected).count() as u64
    }

    /// A whole number, so small that every partial sum over the ranks is exact.
    fn input(&self, rank: u32, index: usize) -> u64 {
        let exact = exact_up_to(self.data_type);
        let (rank, index, ranks) = (u64::from(rank), index as u64, u64::from(self.ranks));
        let terms = match &self.stated {
            Some(stated) => stated.terms,
            None if !self.reduces() => 1,
            // With more ranks than the type can count, they take turns to contribute.
            None if (rank + index) % ranks >= exact / 2 => return 0,
            None => ranks.min(exact / 2),
        };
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
    use oxccl_plan::compile::{Builder, Hints, Options, Span};
    use oxccl_plan::{Placement, xml};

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

    #[test]
    fn a_custom_call_is_held_to_its_stated_result() {
        let shape =
            Shape { collective: Collective::Custom, ranks: 2, chunks_per_segment: 2, root: 0 };
        let mut builder = Builder::new(shape, Placement::OutOfPlace).unwrap();
        builder.copy(Span::input(0, 0), Span::output(1, 1), Hints::default()).unwrap();
        builder.reduce(Span::input(1, 1), Span::output(1, 1), Hints::default()).unwrap();
        let verified = builder.compile(&Options::default()).unwrap();
        let text = xml::write(&verified, &xml::Heading::new("sum")).unwrap();
        let plan = xml::Document::read(text.as_bytes()).unwrap().verify(String::new()).unwrap();

        let mut workload = Workload::new("custom".parse().unwrap(), DataType::U8, 2, 0, 5001);
        workload.expect(&Stated::of(&plan, DataType::U8).unwrap());
        assert_eq!(workload.count, 5000);
        let [first, mut output] = [0, 1].map(|rank| {
            let mut input = vec![0; 5000];
            workload.fill_input(rank, &mut input);
            input
        });
        assert_eq!([0, 1].map(|rank| workload.count_wrong(rank, &output)), [0, 2500]);
        (0..2500).for_each(|at| output[2500 + at] += first[at]);
        assert_eq!(workload.count_wrong(1, &output), 0);
        output[4999] += 1;
        assert_eq!(workload.count_wrong(1, &output), 1);
    }
}
