//! Sound but awkward plans: ranges of any length, spread over many blocks, through any buffer.

use fastrand::Rng;
use oxccl_plan::{
    Block, Buffer, Chunk, Collective, Operand, Placement, Plan, Program, Shape, Step, StepId, Wait,
};

/// A chunk of a rank.
type Place = (u32, Chunk);

/// Turns a sequence of copies and sums into steps that wait for whatever they conflict with.
struct Tracer<'a> {
    rng: &'a mut Rng,
    placement: Placement,
    plan: Plan,
    next_channel: u32,
}

impl Tracer<'_> {
    /// The same for aliases.
    fn identity(&self, rank: u32, chunk: Chunk) -> Chunk {
        let (input, output) = self.plan.shape.in_place_offsets(rank);
        let segments = match (self.placement, chunk.buffer) {
            (Placement::OutOfPlace, _) | (_, Buffer::Scratch) => return chunk,
            (_, Buffer::Input) => input,
            (_, Buffer::Output) => output,
        };
        Chunk { buffer: Buffer::Input, ..chunk.plus(segments * self.plan.shape.chunks_per_segment) }
    }

    fn append(&mut self, rank: u32, mut step: Step) {
        let clobbers = |writer: &Step, other: &Step| {
            let touched = || other.reads().chain(other.writes()).map(|c| self.identity(rank, c));
            writer.writes().any(|chunk| touched().any(|c| c == self.identity(rank, chunk)))
        };
        let earlier = self.plan.programs[rank as usize].steps();
        let conflicts: Vec<StepId> = earlier
            .filter(|(_, other)| clobbers(&step, other) || clobbers(other, &step))
            .map(|(id, _)| id)
            .collect();
        let block = self.rng.u32(..3);
        step.waits
            .extend(conflicts.into_iter().filter(|id| id.block != block).map(Wait::this_pass));
        self.plan.programs[rank as usize].blocks[block as usize].steps.push(step);
    }

    /// Sets `to` to `from`, plus `addend` on the same rank as `to`, in ranges of random length.
    fn send(&mut self, from: Place, to: Place, addend: Option<Chunk>, count: u32) {
        let mut done = 0;
        while done < count {
            let count = self.rng.u32(1..=count - done);
            let local = |chunk: Chunk| Operand::Local(chunk.plus(done));
            let mut source = local(from.1);
            if from.0 != to.0 {
                self.next_channel += 1;
                let link = Operand::link(to.0, self.next_channel);
                self.append(from.0, Step { count, ..Step::new([source], [link]) });
                source = Operand::link(from.0, self.next_channel);
            }
            let sources = addend.map(local).into_iter().chain([source]);
            self.append(to.0, Step { count, ..Step::new(sources, [local(to.1)]) });
            done += count;
        }
    }

    fn scratch(&mut self, rank: u32, count: u32) -> Place {
        let used = &mut self.plan.programs[rank as usize].scratch_chunks;
        *used += count;
        (rank, Chunk { buffer: Buffer::Scratch, index: *used - count })
    }

    /// Sums `count` chunks from `first` of every rank's input into `sum`.
    fn reduce(&mut self, first: u32, sum: Place, count: u32) {
        let mut addend = input(sum.0, first).1;
        for rank in (0..self.plan.shape.ranks).filter(|&rank| rank != sum.0) {
            let mut from = input(rank, first);
            if self.rng.bool() {
                let stop = self.scratch(sum.0, count);
                self.send(from, stop, None, count);
                from = stop;
            }
            self.send(from, sum, Some(addend), count);
            addend = sum.1;
        }
    }

    fn trace(&mut self) {
        let Shape { collective, ranks, chunks_per_segment: each, root } = self.plan.shape;
        let pairs = || (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to)));
        match collective {
            Collective::AllReduce => {
                let sum = if self.rng.bool() { input(0, 0) } else { output(0, 0) };
                self.reduce(0, sum, each);
                (0..ranks).for_each(|to| self.send(sum, output(to, 0), None, each));
            }
            Collective::Reduce => {
                let via = output(self.rng.u32(..ranks), 0);
                self.reduce(0, via, each);
                self.send(via, output(root, 0), None, each);
            }
            Collective::ReduceScatter => {
                self.reduce(0, input(0, 0), ranks * each);
                (0..ranks).for_each(|to| self.send(input(0, to * each), output(to, 0), None, each));
            }
            Collective::AllGather | Collective::Gather => {
                for from in 0..ranks {
                    self.send(input(from, 0), output(root, from * each), None, each);
                }
                for to in (0..ranks).filter(|&to| collective == Collective::AllGather && to != root)
                {
                    self.send(output(root, 0), output(to, 0), None, ranks * each);
                }
            }
            Collective::Broadcast | Collective::Scatter => {
                let stride = if collective == Collective::Scatter { each } else { 0 };
                (0..ranks)
                    .for_each(|to| self.send(input(root, to * stride), output(to, 0), None, each));
            }
            Collective::AllToAll => {
                let mut starts: Vec<_> = (0..ranks).map(|rank| input(rank, 0)).collect();
                if self.placement == Placement::InPlace {
                    for start in &mut starts {
                        let kept = self.scratch(start.0, ranks * each);
                        self.send(std::mem::replace(start, kept), kept, None, ranks * each);
                    }
                }
                for (from, to) in pairs() {
                    let start = (from, starts[from as usize].1.plus(to * each));
                    self.send(start, output(to, from * each), None, each);
                }
            }
            Collective::Custom => unreachable!("a custom plan has no result to check"),
        }
    }
}

fn input(rank: u32, index: u32) -> Place {
    (rank, Chunk { buffer: Buffer::Input, index })
}

fn output(rank: u32, index: u32) -> Place {
    (rank, Chunk { buffer: Buffer::Output, index })
}

pub fn plan(rng: &mut Rng, collective: Collective, placement: Placement) -> Plan {
    let ranks = rng.u32(2..=4);
    let root = if collective.is_rooted() { rng.u32(..ranks) } else { 0 };
    let shape = Shape { collective, ranks, root, chunks_per_segment: rng.u32(1..=4) };
    let program = Program { blocks: vec![Block::default(); 3], scratch_chunks: 0 };
    let plan = Plan { shape, programs: vec![program; ranks as usize] };
    let mut tracer = Tracer { rng, placement, plan, next_channel: 0 };
    tracer.trace();
    tracer.plan
}
