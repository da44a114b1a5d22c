//! Writes a verified plan as XML.

use std::collections::HashMap;
use std::fmt::{self, Write};
use std::ops::RangeInclusive;
use std::sync::Arc;

use super::dialect::{Dialect, Limits};
use super::{MAX_FILE_BYTES, outcome};
use crate::catalog::Verified;
use crate::topology::HostLayout;
use crate::{Block, Buffer, Chunk, Collective, Link, Operand, Placement, Program, Protocol, Step};

/// MSCCL keeps a name in 64 bytes.
const MAX_NAME_BYTES: usize = 63;

/// What a file says about its plan.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Heading {
    pub name: String,
    pub protocol: Protocol,
    /// Sizes of the call's largest buffer that the plan serves.
    pub bytes: RangeInclusive<u64>,
    /// The only machine type that it serves.
    pub machine: Option<String>,
    /// The only hosts that it serves.
    pub layout: Option<Arc<HostLayout>>,
    pub dialect: Dialect,
}

impl Heading {
    /// Makes a heading for all sizes and machines, with the Simple protocol.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            protocol: Protocol::Simple,
            bytes: 0..=u64::MAX,
            machine: None,
            layout: None,
            dialect: Dialect::default(),
        }
    }
}

/// Why a plan has no file in the dialect asked for.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct Unwritable(String);

impl From<fmt::Error> for Unwritable {
    fn from(_: fmt::Error) -> Self {
        unreachable!("a string takes any text")
    }
}

/// Every compiled plan can be written. Others need steps of MSCCL's types, and blocks with at most
/// one link each way, both on one channel.
pub fn write(verified: &Verified, heading: &Heading) -> Result<String, Unwritable> {
    let plan = &verified.plan;
    let steps = || plan.programs.iter().flat_map(|program| program.steps()).map(|(_, step)| step);
    let links = steps().flat_map(Step::links).map(|(_, link)| link);
    let channels = links.map(|link| link.channel + 1).max().unwrap_or(1);
    let mut text = String::with_capacity(128 * steps().count());
    write_algo(&mut text, verified, heading, channels)?;
    if let Some(outcome) = &verified.outcome {
        outcome::write(&mut text, outcome)?;
    }
    let (inputs, outputs) = plan.shape.chunks(plan.shape.root);
    for (rank, program) in plan.programs.iter().enumerate() {
        let on_rank = |cause| Unwritable(format!("rank {rank} {cause}"));
        let blocks = program.blocks.iter().map(Outline::of).collect::<Result<Vec<_>, _>>();
        let blocks = blocks.map_err(|cause| on_rank(cause.to_owned()))?;
        if let Some(limits) = heading.dialect.limits() {
            let chunks = inputs.max(outputs).max(program.scratch_chunks);
            check_limits(&limits, program, &blocks, channels, chunks).map_err(|cause| {
                on_rank(format!("{cause} in the {} dialect", heading.dialect.name()))
            })?;
        }
        let scratch = program.scratch_chunks;
        writeln!(
            text,
            r#"  <gpu id="{rank}" i_chunks="{inputs}" o_chunks="{outputs}" s_chunks="{scratch}">"#
        )?;
        write_blocks(&mut text, program, &blocks)?;
        text.push_str("  </gpu>\n");
        if text.len() > MAX_FILE_BYTES {
            let limit = MAX_FILE_BYTES >> 20;
            return Err(Unwritable(format!("the file would pass the limit of {limit} MiB")));
        }
    }
    text.push_str("</algo>\n");
    Ok(text)
}

fn write_algo(
    text: &mut String,
    verified: &Verified,
    heading: &Heading,
    channels: u32,
) -> Result<(), Unwritable> {
    let (shape, dialect) = (verified.plan.shape, heading.dialect);
    let coll = dialect.spelling(shape.collective).map_err(Unwritable)?;
    // RCCL, which alone has plans for these two, counts one rank's part.
    let (segments, divisor) = match shape.collective {
        Collective::Gather | Collective::Scatter => (1, shape.ranks.into()),
        _ => (shape.widest_segments(), 1),
    };
    let (first, last) = (heading.bytes.start().div_ceil(divisor), heading.bytes.end() / divisor);
    if last < first.max(1) {
        return Err(Unwritable("the plan's range of sizes is empty".to_owned()));
    }
    let last = (*heading.bytes.end() < i64::MAX as u64).then_some(last);
    let serves = |placement| u8::from(verified.proofs.iter().any(|p| p.placement == placement));
    write!(
        text,
        r#"<algo name="{}" proto="{}" nchannels="{channels}" nchunksperloop="{}" ngpus="{}" coll="{coll}" inplace="{}""#,
        plain(&heading.name),
        heading.protocol,
        segments * shape.chunks_per_segment,
        shape.ranks,
        serves(Placement::InPlace),
    )?;
    if dialect == Dialect::Msccl {
        // It takes 0 for an empty range, and sizes its scratch by the maximum.
        write!(text, r#" minBytes="{first}""#)?;
        last.map_or(Ok(()), |last| write!(text, r#" maxBytes="{}""#, last + 1))?;
    } else {
        let (apart, last) = (serves(Placement::OutOfPlace), last.unwrap_or(0));
        write!(text, r#" outofplace="{apart}" minBytes="{first}" maxBytes="{last}""#)?;
    }
    if let Some(machine) = &heading.machine {
        write!(text, r#" machine="{}""#, plain(machine))?;
    }
    if let Some(layout) = &heading.layout {
        let name = if layout.whole_hosts { "oxccl_hosts" } else { "oxccl_islands" };
        write!(text, r#" {name}="{}""#, layout.spelling())?;
    }
    Ok(writeln!(text, ">")?)
}

/// MSCCL's parser knows no entities, so what would need one is replaced.
fn plain(text: &str) -> String {
    let is_plain = |c: char| c == ' ' || (c.is_ascii_graphic() && !"<>&\"'".contains(c));
    text.chars().take(MAX_NAME_BYTES).map(|c| if is_plain(c) { c } else { '_' }).collect()
}

/// A block as its `<tb>` has it.
struct Outline {
    send: Option<Link>,
    receive: Option<Link>,
    /// The number of each step in the file, where all but one of its waits precede it as `nop`s.
    numbers: Vec<u32>,
}

impl Outline {
    fn of(block: &Block) -> Result<Self, &'static str> {
        let mut outline = Self { send: None, receive: None, numbers: Vec::new() };
        let mut written = 0;
        for step in &block.steps {
            form(step).ok_or("has a step that is of none of MSCCL's types")?;
            if step.incoming().any(|link| *outline.receive.get_or_insert(link) != link)
                || step.outgoing().any(|link| *outline.send.get_or_insert(link) != link)
            {
                return Err("has a thread block with two links in one direction");
            }
            written += step.waits.len().max(1) as u32;
            outline.numbers.push(written - 1);
        }
        match outline.send.zip(outline.receive) {
            Some((a, b)) if a.channel != b.channel => Err("has a thread block on two channels"),
            _ => Ok(outline),
        }
    }

    fn len(&self) -> u32 {
        self.numbers.last().map_or(0, |last| last + 1)
    }
}

/// The type of a step, with its `src` and `dst`.
fn form(step: &Step) -> Option<(&'static str, Option<Chunk>, Option<Chunk>)> {
    use Operand::{Link, Local};
    if step.waits.iter().any(|wait| wait.previous_pass) {
        return None;
    }
    Some(match (&step.sources[..], &step.destinations[..]) {
        (&[Local(src)], [Link(_)]) => ("s", Some(src), None),
        ([Link(_)], &[Local(dst)]) => ("r", None, Some(dst)),
        ([Link(_)], &[Local(dst), Link(_)]) => ("rcs", None, Some(dst)),
        (&[Link(_), Local(src)], &[Local(dst)]) => ("rrc", Some(src), Some(dst)),
        (&[Link(_), Local(src)], [Link(_)]) => ("rrs", Some(src), None),
        (&[Link(_), Local(src)], &[Local(dst), Link(_)]) => ("rrcs", Some(src), Some(dst)),
        (&[Local(src)], &[Local(dst)]) => ("cpy", Some(src), Some(dst)),
        (&[Local(held), Local(src)], &[Local(dst)]) if held == dst => ("re", Some(src), Some(dst)),
        _ => return None,
    })
}

fn check_limits(
    limits: &Limits,
    program: &Program,
    blocks: &[Outline],
    channels: u32,
    chunks: u32,
) -> Result<(), String> {
    let mut peers = HashMap::new();
    for block in blocks {
        for (side, link) in [block.send, block.receive].into_iter().enumerate() {
            link.inspect(|link| *peers.entry((side, link.channel)).or_insert(0) += 1);
        }
    }
    let steps = || blocks.iter().map(Outline::len);
    let count = program.steps().map(|(_, step)| step.count).max();
    let found = [
        (blocks.len() as u32, limits.blocks, "thread blocks"),
        (steps().max().unwrap_or(0), limits.steps_per_block, "steps in a thread block"),
        (channels, limits.channels, "channels"),
        (peers.into_values().max().unwrap_or(0), limits.peers_per_channel, "peers on a channel"),
        (steps().map(|steps| steps + 1).sum::<u32>() + 2, limits.elements, "XML elements"),
        (count.unwrap_or(0), limits.count, "chunks in a step"),
        (chunks, limits.offset, "chunks in a buffer"),
    ];
    match found.into_iter().find(|(found, limit, _)| found > limit) {
        Some((found, limit, what)) => Err(format!("has {found} {what}, but the limit is {limit}")),
        None => Ok(()),
    }
}

fn write_blocks(text: &mut String, program: &Program, outlines: &[Outline]) -> fmt::Result {
    let mut awaited: Vec<_> = outlines.iter().map(|o| vec![false; o.numbers.len()]).collect();
    for wait in program.steps().flat_map(|(_, step)| &step.waits) {
        awaited[wait.on.block as usize][wait.on.step as usize] = true;
    }
    for (id, (block, outline)) in program.blocks.iter().zip(outlines).enumerate() {
        let [send, recv] = [outline.send, outline.receive].map(|l| l.map_or(-1, |l| l.peer as i32));
        let chan = outline.send.or(outline.receive).map_or(0, |link| link.channel);
        writeln!(text, r#"    <tb id="{id}" send="{send}" recv="{recv}" chan="{chan}">"#)?;
        for ((step, &number), &signals) in
            block.steps.iter().zip(&outline.numbers).zip(&awaited[id])
        {
            let mut waits = step.waits.iter().map(|wait| {
                (wait.on.block, outlines[wait.on.block as usize].numbers[wait.on.step as usize])
            });
            let own_wait = waits.next_back();
            for (number, wait) in (number - waits.len() as u32..).zip(waits) {
                write_step(text, number, ("nop", None, None), 0, Some(wait), false);
            }
            let form = form(step).expect("its outline has checked it");
            write_step(text, number, form, step.count, own_wait, signals);
        }
        text.push_str("    </tb>\n");
    }
    Ok(())
}

/// Large plans are mostly this line, so it does without the cost of `write!`.
fn write_step(
    text: &mut String,
    number: u32,
    (kind, src, dst): (&str, Option<Chunk>, Option<Chunk>),
    count: u32,
    wait: Option<(u32, u32)>,
    signals: bool,
) {
    let digits = &mut itoa::Buffer::new();
    let mut put = |text: &mut String, label: &str, number: Option<u32>| {
        text.push_str(label);
        text.push_str(number.map_or("-1", |number| digits.format(number)));
    };
    let buffer = |chunk: Option<Chunk>, unused| match chunk.map_or(unused, |chunk| chunk.buffer) {
        Buffer::Input => "i",
        Buffer::Output => "o",
        Buffer::Scratch => "s",
    };
    put(text, r#"      <step s=""#, Some(number));
    text.extend([r#"" type=""#, kind, r#"" srcbuf=""#, buffer(src, Buffer::Input)]);
    put(text, r#"" srcoff=""#, src.map(|chunk| chunk.index));
    text.extend([r#"" dstbuf=""#, buffer(dst, Buffer::Output)]);
    put(text, r#"" dstoff=""#, dst.map(|chunk| chunk.index));
    put(text, r#"" cnt=""#, Some(count));
    put(text, r#"" depid=""#, wait.map(|(block, _)| block));
    put(text, r#"" deps=""#, wait.map(|(_, step)| step));
    put(text, r#"" hasdep=""#, Some(signals.into()));
    text.push_str("\"/>\n");
}
