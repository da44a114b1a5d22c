//! The links of the machines and shapes that MSCCL's tools know by name.

/// The DGX-1's GPUs lie on two cycles: one of double NVLinks, one of single ones.
const DGX1_DOUBLE: [usize; 8] = [0, 1, 3, 2, 6, 7, 5, 4];
const DGX1_SINGLE: [usize; 8] = [0, 2, 1, 5, 6, 4, 7, 3];
const AMD4_CYCLE: [usize; 4] = [0, 1, 3, 2];
/// One of the two groups of four within which links are faster.
const AMD8_GROUP: [usize; 4] = [0, 2, 3, 5];

/// A pattern of links, each with the same bandwidth both ways.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    Dgx1,
    Amd4,
    Amd8,
    Ring,
    Line,
    /// Rank 0 is the centre.
    Star,
}

impl Pattern {
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "dgx1" | "ndv2" => Some(Self::Dgx1),
            "amd4" => Some(Self::Amd4),
            "amd8" => Some(Self::Amd8),
            "ring" => Some(Self::Ring),
            "line" => Some(Self::Line),
            "star" => Some(Self::Star),
            _ => None,
        }
    }

    /// Between two of so many `ranks`. Zero means that they have no link.
    pub fn bandwidth(self, ranks: usize, a: usize, b: usize) -> u32 {
        match self {
            _ if a == b => 0,
            Self::Dgx1 => 2 * on_cycle(&DGX1_DOUBLE, a, b) + on_cycle(&DGX1_SINGLE, a, b),
            Self::Amd4 => on_cycle(&AMD4_CYCLE, a, b),
            Self::Amd8 => 5 + u32::from(AMD8_GROUP.contains(&a) == AMD8_GROUP.contains(&b)),
            Self::Ring => [1, ranks - 1].contains(&a.abs_diff(b)).into(),
            Self::Line => (a.abs_diff(b) == 1).into(),
            Self::Star => (a == 0 || b == 0).into(),
        }
    }
}

fn on_cycle(cycle: &[usize], a: usize, b: usize) -> u32 {
    let mut sides = cycle.iter().zip(cycle.iter().cycle().skip(1));
    sides.any(|side| side == (&a, &b) || side == (&b, &a)).into()
}
