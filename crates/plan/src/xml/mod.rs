//! MSCCL's XML: plans in both dialects, and the list of plans that `MSCCL_CONFIG` names.

mod config;
mod dialect;
mod header;
pub(crate) mod markup;
mod outcome;
mod program;
mod write;

use std::sync::Arc;

pub use config::{Load, read_config};
pub use dialect::Dialect;
pub(crate) use dialect::{MAX_MSCCL_CHANNELS, MAX_MSCCL_COUNT, MAX_RCCL_BLOCKS};
pub use markup::{MAX_FILE_BYTES, check_file_size};
pub use write::{Heading, Unwritable, write};

use crate::catalog::{Entry, Verified};
use crate::outcome::Outcome;
use crate::verify::{Fault, FaultKind, infer_root, spread_links};
use crate::{Placement, Plan, Protocol};
use header::Header;
use markup::Scanner;
use program::Body;

/// A plan as its file has it, not yet verified.
pub struct Document {
    /// Has root 0, since files name none.
    pub plan: Plan,
    header: Header,
    outcome: Option<Outcome>,
    /// The line of each step, by rank and block.
    lines: Vec<Vec<Vec<u32>>>,
    unsignalled: Option<Fault>,
}

/// How many ranks a plan is for. The start of its file, up to the end of the first tag, is enough.
pub fn rank_count(start: &[u8]) -> Result<u32, Fault> {
    // The start may end within a character, so only a failure is held to the whole encoding.
    let text = encoding_rs::UTF_8.decode(start).0;
    let count = Scanner::new(&text).root("algo").and_then(|algo| header::rank_count(&algo));
    count.map_err(|fault| markup::decode(start).err().unwrap_or(fault))
}

impl Document {
    pub fn read(file: &[u8]) -> Result<Self, Fault> {
        let text = markup::decode(file)?;
        let mut scanner = Scanner::new(&text);
        let algo = scanner.root("algo")?;
        let mut header = Header::read(&algo)?;
        let Body { programs, lines, extents, outcome, unsignalled } =
            Body::read(&mut scanner, &algo, header.ranks)?;
        scanner.finish()?;
        let shape = header.settle(extents).map_err(|fault| fault.on_line(algo.line))?;
        Ok(Self { plan: Plan { shape, programs }, header, outcome, lines, unsignalled })
    }

    /// The placements that the plan was written for. There is at least one.
    pub fn placements(&self) -> &[Placement] {
        &self.header.placements
    }

    pub fn set_protocol(&mut self, protocol: Protocol) {
        self.header.protocol = protocol;
    }

    /// The unreceived messages that MSCCL's links hold under the plan's protocol.
    pub fn link_depth(&self) -> usize {
        match self.header.protocol {
            Protocol::Simple => 2,
            Protocol::LL | Protocol::LL128 => 8,
        }
    }

    /// Finds the plan's root, verifies it, and offers it to selection under `name`.
    pub fn verify(self, name: String) -> Result<Entry, Fault> {
        let depth = self.link_depth();
        let Self { mut plan, header, outcome, lines, unsignalled } = self;
        let placement = header.placements[0];
        let verified = spread_links(&mut plan, placement, depth).and_then(|()| {
            if plan.shape.collective.is_rooted() {
                // A plan that has no root fails below as well, where every placement is looked at.
                plan.shape.root = infer_root(&plan, placement).unwrap_or(0);
            }
            Verified::with_outcome(plan, &header.placements, outcome)
        });
        let verified = verified.map_err(|fault| {
            let fault = unsignalled.filter(|_| fault.kind == FaultKind::Deadlock).unwrap_or(fault);
            match fault.rank.zip(fault.step) {
                Some((rank, id)) => {
                    fault.on_line(lines[rank as usize][id.block as usize][id.step as usize])
                }
                None => fault,
            }
        })?;
        let Header { protocol, bytes, machine, layout, .. } = header;
        Ok(Entry { name, verified: Arc::new(verified), protocol, bytes, machine, layout })
    }
}
