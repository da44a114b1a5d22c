//! What a collective asks for: which inputs must reach which outputs.

use std::collections::HashSet;
use std::fmt;
use std::str::FromStr;

use oxccl_plan::Collective;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::schedule::{Item, Slot};
use crate::{Invalid, bare, ensure, json};

/// Segments in a buffer of a custom collective.
const MAX_SEGMENTS: u32 = 1 << 16;

/// The collectives that have names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Standard(Collective),
    /// Each rank gets the sum over itself and the ranks below.
    Scan,
    MultirootBroadcast,
    MultirootScatter,
    MultirootGather,
}

impl Kind {
    pub const ALL: [Self; 12] = [
        Self::Standard(Collective::AllReduce),
        Self::Standard(Collective::AllGather),
        Self::Standard(Collective::ReduceScatter),
        Self::Standard(Collective::AllToAll),
        Self::Standard(Collective::Broadcast),
        Self::Standard(Collective::Reduce),
        Self::Standard(Collective::Gather),
        Self::Standard(Collective::Scatter),
        Self::Scan,
        Self::MultirootBroadcast,
        Self::MultirootScatter,
        Self::MultirootGather,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Standard(collective) => collective.name(),
            Self::Scan => "scan",
            Self::MultirootBroadcast => "multirootbroadcast",
            Self::MultirootScatter => "multirootscatter",
            Self::MultirootGather => "multirootgather",
        }
    }
}

impl FromStr for Kind {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        Self::ALL.into_iter().find(|kind| kind.name() == bare(text)).ok_or_else(|| {
            let names = Self::ALL.map(Self::name).join(", ");
            Invalid(format!("unknown collective {text:?}; expected one of {names}"))
        })
    }
}

/// A collective on a number of ranks.
#[derive(Clone, Debug)]
pub struct Pattern {
    name: String,
    /// `None` if it comes from a file.
    kind: Option<Kind>,
    pub(crate) ranks: usize,
    pub(crate) root: usize,
    /// Items of one whole segment each.
    segments: Vec<Item>,
}

impl Pattern {
    /// A rooted collective takes one root, or rank 0 if given none. A multi-root one needs some.
    pub fn new(kind: Kind, ranks: usize, roots: &[usize]) -> Result<Self, Invalid> {
        let name = kind.name();
        match kind {
            Kind::Standard(collective) if collective.is_rooted() => {
                ensure!(roots.len() <= 1, "{name} has one root");
            }
            Kind::Standard(_) | Kind::Scan => ensure!(roots.is_empty(), "{name} has no root"),
            _ => ensure!(!roots.is_empty(), "{name} needs its roots: give --roots"),
        }
        for (index, root) in roots.iter().enumerate() {
            ensure!(*root < ranks, "the root is rank {root}, but there are {ranks} ranks");
            ensure!(!roots[..index].contains(root), "root {root} is given twice");
        }
        let roots = if roots.is_empty() { &[0] } else { roots };
        let slot = |rank, index: usize| Slot { rank, index: index as u32 };
        let one = |rank, index| vec![slot(rank, index)];
        let all = |index| (0..ranks).map(|rank| slot(rank, index)).collect::<Vec<_>>();
        let everyone: Vec<_> = (0..ranks).collect();
        let mut segments = Vec::new();
        let mut add = |inputs, outputs| segments.push(Item { inputs, outputs });
        let mut exchange = |senders: &[usize], receivers: &[usize]| {
            for (nth_sender, &sender) in senders.iter().enumerate() {
                for (nth_receiver, &receiver) in receivers.iter().enumerate() {
                    add(one(sender, nth_receiver), one(receiver, nth_sender));
                }
            }
        };
        use {Collective::*, Kind::*};
        match kind {
            Standard(AllToAll) => exchange(&everyone, &everyone),
            Standard(Scatter) | MultirootScatter => exchange(roots, &everyone),
            Standard(Gather) | MultirootGather => exchange(&everyone, roots),
            Standard(Broadcast) | MultirootBroadcast => {
                roots.iter().enumerate().for_each(|(nth, &root)| add(one(root, 0), all(nth)));
            }
            Standard(AllGather) => (0..ranks).for_each(|rank| add(one(rank, 0), all(rank))),
            Standard(ReduceScatter) => (0..ranks).for_each(|rank| add(all(rank), one(rank, 0))),
            Standard(Reduce) => add(all(0), one(roots[0], 0)),
            Standard(AllReduce) | Scan => add(all(0), all(0)),
            Standard(Custom) => {
                return Err(Invalid("a custom collective comes from a file".into()));
            }
        }
        Ok(Self { name: name.into(), kind: Some(kind), ranks, root: roots[0], segments })
    }

    /// Reads a collective file. `name` serves if the file has none.
    pub fn read(file: &[u8], name: &str, ranks: usize) -> Result<Self, Invalid> {
        let File { name: own_name, segments: entries, .. } =
            json::parse_versioned(&json::decode(file)?)?;
        let (mut sources, mut filled, mut segments) = (HashSet::new(), HashSet::new(), Vec::new());
        for (nth, Entry { from, to }) in entries.into_iter().enumerate() {
            let entry = format!("segments[{nth}]");
            let slot = |(rank, index): (usize, u32)| {
                ensure!(rank < ranks, "{entry} names rank {rank}, but there are {ranks} ranks");
                ensure!(
                    index < MAX_SEGMENTS,
                    "{entry} names segment {index}; the limit is {}",
                    MAX_SEGMENTS - 1
                );
                Ok(Slot { rank, index })
            };
            ensure!(!to.is_empty(), "{entry} goes nowhere");
            ensure!(
                sources.insert(from),
                "{entry} repeats the input {from:?}: list all its outputs in one entry"
            );
            for output in &to {
                ensure!(
                    filled.insert(*output),
                    "{entry} fills the output {output:?} a second time"
                );
            }
            let mut outputs = to.into_iter().map(slot).collect::<Result<Vec<_>, _>>()?;
            outputs.sort_unstable();
            segments.push(Item { inputs: vec![slot(from)?], outputs });
        }
        let travels = |item: &Item| item.outputs.iter().any(|to| to.rank != item.inputs[0].rank);
        ensure!(segments.iter().any(travels), "no segment goes to another rank");
        let name = own_name.unwrap_or_else(|| name.into());
        Ok(Self { name, kind: None, ranks, root: 0, segments })
    }

    /// The collective as a plan's file names it.
    pub fn collective(&self) -> Collective {
        match self.kind {
            Some(Kind::Standard(collective)) => collective,
            _ => Collective::Custom,
        }
    }

    /// Zero unless the collective is rooted.
    pub fn root(&self) -> u32 {
        self.root as u32
    }

    /// The chunk count at which all ranks can have an equal share of the work.
    pub fn natural_chunks(&self) -> u32 {
        if self.collective() == Collective::AllReduce { self.ranks as u32 } else { 1 }
    }

    pub(crate) fn is_scan(&self) -> bool {
        self.kind == Some(Kind::Scan)
    }

    pub(crate) fn sums(&self) -> bool {
        self.segments[0].inputs.len() > 1
    }

    /// Whether the sum at rank `output` has the term of rank `input`.
    pub(crate) fn counts(&self, input: usize, output: usize) -> bool {
        !self.is_scan() || input <= output
    }

    /// Chunks that ranks read or end with, for each chunk of a segment.
    pub(crate) fn size(&self) -> u64 {
        self.segments.iter().map(|item| item.inputs.len().max(item.outputs.len()) as u64).sum()
    }

    /// Gives one item for each chunk of the result.
    pub(crate) fn items(&self, chunks: u32) -> Vec<Item> {
        let cut = |slots: &[Slot], chunk| {
            slots.iter().map(|slot| Slot { index: slot.index * chunks + chunk, ..*slot }).collect()
        };
        let chunks_of = |segment| (0..chunks).map(move |chunk| (segment, chunk));
        let item = |(segment, chunk): (&Item, u32)| Item {
            inputs: cut(&segment.inputs, chunk),
            outputs: cut(&segment.outputs, chunk),
        };
        self.segments.iter().flat_map(chunks_of).map(item).collect()
    }

    /// Gives one item for each chunk of input, to be summed only where it arrives.
    pub(crate) fn terms(&self, chunks: u32) -> Vec<Item> {
        let mut terms = Vec::new();
        for item in self.items(chunks) {
            terms.extend(item.inputs.iter().map(|&input| {
                let outputs = item.outputs.iter().filter(|to| self.counts(input.rank, to.rank));
                Item { inputs: vec![input], outputs: outputs.copied().collect() }
            }));
        }
        terms.sort_by_key(|term| term.inputs[0]);
        terms
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.name)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(rename = "version")]
    _version: IgnoredAny,
    name: Option<String>,
    segments: Vec<Entry>,
}

/// Pairs of a rank and a segment.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    from: (usize, u32),
    to: Vec<(usize, u32)>,
}
