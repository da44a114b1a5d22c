//! The order that moves must keep, because they touch the same chunks.

use super::expand::{Expanded, Move};

/// What a move does on one of its two ranks. Both halves of a local move are one step.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Half(u32);

impl Half {
    pub fn reading(number: u32) -> Self {
        Self(number * 2)
    }

    pub fn writing(number: u32) -> Self {
        Self(number * 2 + 1)
    }

    /// The number of its move.
    pub fn number(self) -> u32 {
        self.0 / 2
    }

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A list for each half, all in one vector.
struct Lists<T> {
    starts: Vec<u32>,
    items: Vec<T>,
}

impl<T> Lists<T> {
    fn of(&self, half: Half) -> &[T] {
        &self.items[self.starts[half.index()] as usize..self.starts[half.index() + 1] as usize]
    }
}

pub struct Hazards {
    before: Lists<Half>,
    after: Lists<u32>,
    /// For each move, the length of the longest chain of moves that waits for it.
    pub heights: Vec<u32>,
    /// For each move, how often the chunks that it writes are read. A result counts as a read.
    uses: Vec<u32>,
}

impl Hazards {
    pub fn find(expanded: &Expanded) -> Self {
        let moves = &expanded.moves;
        let mut history = History {
            cells: vec![(None, None); expanded.cells as usize],
            reads: Vec::new(),
            uses: vec![0; moves.len()],
        };
        let mut before = Lists { starts: vec![0], items: Vec::new() };
        let mut found = Vec::new();
        let mut close = |found: &mut Vec<Half>| {
            found.sort_unstable();
            found.dedup();
            before.items.append(found);
            before.starts.push(before.items.len() as u32);
        };
        for (number, next) in (0..).zip(moves) {
            history.read(number, next, &mut found);
            close(&mut found);
            history.write(number, next, &mut found);
            close(&mut found);
        }
        let History { cells, mut uses, .. } = history;
        for cell in expanded.results.iter().cloned().flatten() {
            if let Some(writer) = cells[cell as usize].0 {
                uses[writer as usize] += 1;
            }
        }
        let after = invert(&before);
        let mut hazards = Self { before, after, heights: vec![0; moves.len()], uses };
        for number in (0..moves.len() as u32).rev() {
            let halves = [Half::reading(number), Half::writing(number)];
            let followers = halves.into_iter().flat_map(|half| hazards.after(half));
            let height = followers.map(|&next| hazards.heights[next as usize] + 1).max();
            hazards.heights[number as usize] = height.unwrap_or(0);
        }
        hazards
    }

    /// The halves, all on the same rank, that `half` must follow.
    pub fn before(&self, half: Half) -> &[Half] {
        self.before.of(half)
    }

    /// The moves that have a half that must follow `half`, once for each such half.
    pub fn after(&self, half: Half) -> &[u32] {
        self.after.of(half)
    }

    /// Whether one read of all of the move's chunks is the only use of what it writes.
    pub fn is_read_once(&self, number: u32, count: u32) -> bool {
        self.uses[number as usize] == count
    }
}

struct History {
    /// For each cell: its last writer, and the head of a list in `reads` of its readers since.
    cells: Vec<(Option<u32>, Option<u32>)>,
    reads: Vec<(u32, Option<u32>)>,
    uses: Vec<u32>,
}

impl History {
    fn read(&mut self, number: u32, next: &Move, before: &mut Vec<Half>) {
        for (writer, readers) in &mut self.cells[next.from.cell as usize..][..next.count as usize] {
            if let Some(writer) = *writer {
                before.push(Half::writing(writer));
                self.uses[writer as usize] += 1;
            }
            self.reads.push((number, *readers));
            *readers = Some(self.reads.len() as u32 - 1);
        }
    }

    fn write(&mut self, number: u32, next: &Move, before: &mut Vec<Half>) {
        for cell in &mut self.cells[next.to.cell as usize..][..next.count as usize] {
            let (writer, mut readers) = std::mem::replace(cell, (Some(number), None));
            if let Some(writer) = writer {
                self.uses[writer as usize] += u32::from(next.reduces);
                // Any reader has itself waited for the writer.
                before.extend(readers.is_none().then_some(Half::writing(writer)));
            }
            while let Some(at) = readers {
                let reader;
                (reader, readers) = self.reads[at as usize];
                before.extend((reader != number).then_some(Half::reading(reader)));
            }
        }
    }
}

fn invert(before: &Lists<Half>) -> Lists<u32> {
    let mut starts = vec![0; before.starts.len()];
    for earlier in &before.items {
        starts[earlier.index() + 1] += 1;
    }
    for half in 1..starts.len() {
        starts[half] += starts[half - 1];
    }
    let (mut ends, mut items) = (starts.clone(), vec![0; before.items.len()]);
    for half in (0..starts.len() as u32 - 1).map(Half) {
        for earlier in before.of(half) {
            items[ends[earlier.index()] as usize] = half.number();
            ends[earlier.index()] += 1;
        }
    }
    Lists { starts, items }
}
