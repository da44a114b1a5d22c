//! The `<algo>` tag: what a plan computes and for which calls.

use std::ops::RangeInclusive;
use std::sync::Arc;

use super::markup::{Attribute, Element};
use crate::topology::HostLayout;
use crate::verify::Fault;
use crate::verify::limits::{MAX_RANKS, at_most};
use crate::{Collective, Placement, Protocol, Shape};

/// RCCL reads plans for these. They have no fixed chunks, so no result that could be proved.
const UNPLANNED: [&str; 4] = ["send", "recv", "sendrecv", "alltoallv"];

pub struct Header {
    pub ranks: u32,
    pub placements: Vec<Placement>,
    pub protocol: Protocol,
    pub bytes: RangeInclusive<u64>,
    pub machine: Option<String>,
    pub layout: Option<Arc<HostLayout>>,
    collective: Collective,
    chunks_per_loop: u32,
}

/// The most input and output chunks that any rank declares or uses.
#[derive(Clone, Copy, Default)]
pub struct Extents {
    pub input: u32,
    pub output: u32,
}

pub fn rank_count(algo: &Element) -> Result<u32, Fault> {
    let [ngpus] = algo.attributes(["ngpus"])?;
    let ranks = positive(&ngpus)?;
    at_most(MAX_RANKS, ranks.into(), "ranks").map_err(|fault| fault.on_line(algo.line))?;
    Ok(ranks)
}

impl Header {
    pub fn read(algo: &Element) -> Result<Self, Fault> {
        let [coll, chunks, proto, inplace, outofplace, min, max, machine] = algo.attributes([
            "coll",
            "nchunksperloop",
            "proto",
            "inplace",
            "outofplace",
            "minBytes",
            "maxBytes",
            "machine",
        ])?;
        if UNPLANNED.iter().any(|name| coll.text().is_some_and(|c| c.eq_ignore_ascii_case(name))) {
            return Err(coll.fault("cannot have a plan: such calls always run as built in"));
        }
        // Only the later dialect, of RCCL and Azure, has `outofplace`.
        let includes_max = outofplace.text().is_some();
        Ok(Self {
            ranks: rank_count(algo)?,
            collective: coll.required(Attribute::parsed)?,
            chunks_per_loop: positive(&chunks)?,
            placements: placements(&inplace, &outofplace)?,
            protocol: proto.parsed()?.unwrap_or(Protocol::Simple),
            bytes: byte_range(&min, &max, includes_max)?,
            machine: machine.text().map(str::to_lowercase),
            layout: layout(algo)?.map(Arc::new),
        })
    }

    /// Works out the shape, and makes the byte range speak of the call's largest buffer.
    pub fn settle(&mut self, extents: Extents) -> Result<Shape, Fault> {
        let Self { collective, ranks, chunks_per_loop: chunks, .. } = *self;
        let shape = Shape { collective, ranks, chunks_per_segment: chunks, root: 0 };
        if self.counts_one_segment(extents) {
            let widen = |bytes: &u64| bytes.saturating_mul(ranks.into());
            self.bytes = widen(self.bytes.start())..=widen(self.bytes.end());
            return Ok(shape);
        }
        match chunks % shape.widest_segments() {
            0 => Ok(Shape { chunks_per_segment: chunks / shape.widest_segments(), ..shape }),
            _ => Err(Fault::invalid(format!(
                "nchunksperloop=\"{chunks}\" is not a multiple of {ranks} ranks, as {collective} \
                 needs"
            ))),
        }
    }

    /// For gather and scatter, RCCL's runtime counts the chunks and bytes of one rank's part, but
    /// generators count the root's buffer. The buffers tell which a file means.
    fn counts_one_segment(&self, Extents { input, output }: Extents) -> bool {
        let (part, whole) = match self.collective {
            Collective::Gather => (input, output),
            Collective::Scatter => (output, input),
            _ => return false,
        };
        let chunks = self.chunks_per_loop;
        !chunks.is_multiple_of(self.ranks) || whole > chunks || part > chunks / self.ranks
    }
}

fn layout(algo: &Element) -> Result<Option<HostLayout>, Fault> {
    let [hosts, islands] = algo.attributes(["oxccl_hosts", "oxccl_islands"])?;
    let whole_hosts = hosts.text().is_some();
    let sizes = if whole_hosts { hosts } else { islands };
    let Some(text) = sizes.text() else { return Ok(None) };
    let layout = HostLayout::parse(text, rank_count(algo)?, whole_hosts);
    layout
        .map(Some)
        .ok_or_else(|| sizes.fault("is not sizes such as 8,3 or 4x8 that add up to ngpus"))
}

fn positive(attribute: &Attribute) -> Result<u32, Fault> {
    match attribute.required(Attribute::number)? {
        0 => Err(attribute.fault("must be at least 1")),
        number => Ok(number),
    }
}

/// Either attribute alone implies the opposite for the other.
fn placements(inplace: &Attribute, outofplace: &Attribute) -> Result<Vec<Placement>, Fault> {
    Ok(match (inplace.flag()?, outofplace.flag()?) {
        (Some(false), Some(false)) => {
            return Err(inplace.fault("and outofplace=\"0\" leave no call to serve"));
        }
        (Some(true), Some(true)) => vec![Placement::InPlace, Placement::OutOfPlace],
        (Some(true), _) | (None, Some(false)) => vec![Placement::InPlace],
        _ => vec![Placement::OutOfPlace],
    })
}

/// A maximum that is missing, zero or -1 sets no limit.
pub fn byte_range(
    min: &Attribute,
    max: &Attribute,
    includes_max: bool,
) -> Result<RangeInclusive<u64>, Fault> {
    let first = min.number()?.unwrap_or(0);
    let last = match max.id::<u64>()? {
        None | Some(0) => u64::MAX,
        Some(bytes) => bytes - u64::from(!includes_max),
    };
    if last < first {
        return Err(max.fault(format!("leaves no size to serve from {first} bytes on")));
    }
    Ok(first..=last)
}
