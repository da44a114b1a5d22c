//! The input as a plan, and as a list of plans. A plan that is accepted is lowered and written again.

mod sketch;

use oxccl_plan::catalog::{Entry, Verified};
use oxccl_plan::lower::{Usage, fuse_links};
use oxccl_plan::verify::limits::MAX_CHUNKS;
use oxccl_plan::verify::{Fault, verify_lowered};
use oxccl_plan::xml::{self, Dialect, Document, Heading};
use oxccl_plan::{Collective, Link, Placement, Plan, Program, Step};

/// The verifier's cost grows with the chunks that a file claims, which takes only a digit each time.
/// Plans between this and the verifier's own limit would take up the whole run.
const MAX_CHUNKS_VERIFIED: u64 = 1 << 10;

/// Says whether the input was a sound plan.
pub fn run(input: &[u8]) -> bool {
    let sketched = input.strip_prefix(&[sketch::MARK]).map(sketch::spell);
    let file = sketched.as_ref().map_or(input, String::as_bytes);
    for load in check(xml::read_config(file)).into_iter().flatten().filter_map(check) {
        assert!(!load.path.is_empty() && !load.bytes.is_empty());
    }
    let ranks = check(xml::rank_count(file));
    let Some(document) = check(Document::read(file)) else { return false };
    assert_eq!(ranks, Some(document.plan.shape.ranks));
    if is_dear(&document.plan) {
        return false;
    }
    let Some(entry) = check(document.verify(String::new())) else { return false };
    lower(&entry.verified);
    entry.verified.coarsened().inspect(|coarse| lower(coarse));
    for dialect in [Dialect::Oxccl, Dialect::Msccl, Dialect::Rccl] {
        write_and_read(&entry, dialect);
    }
    true
}

/// A refusal is one short line, whatever the file holds.
fn check<T>(outcome: Result<T, Fault>) -> Option<T> {
    let is_plain = |text: &str| text.chars().count() < 2000 && !text.contains(char::is_control);
    outcome.map_err(|fault| assert!(is_plain(&fault.to_string()), "{fault:?}")).ok()
}

fn is_dear(plan: &Plan) -> bool {
    let shape = plan.shape;
    let widest = u64::from(shape.widest_segments()) * u64::from(shape.chunks_per_segment);
    let chunks = plan.programs.iter().map(|program| widest + u64::from(program.scratch_chunks));
    (MAX_CHUNKS_VERIFIED..=MAX_CHUNKS).contains(&chunks.sum())
}

/// Each rank takes each placement once, beside neighbours that take the other.
fn lower(verified: &Verified) {
    let shape = verified.plan.shape;
    for (phase, scaled) in [(0, false), (1, false), (0, true), (1, true)] {
        if scaled && !shape.collective.reduces() {
            continue;
        }
        let placements = [Placement::InPlace, Placement::OutOfPlace].into_iter().cycle();
        let placements: Vec<_> = placements.skip(phase).take(shape.ranks as usize).collect();
        let lower = |(rank, &placement)| verified.lower(rank, Usage { placement, scaled });
        let plan = Plan { shape, programs: (0..).zip(&placements).map(lower).collect() };
        if let Err(fault) = verify_lowered(&plan, &placements, 3, scaled) {
            panic!("lowered for {placements:?}, scaled {scaled}: {fault}");
        }
        for program in &plan.programs {
            assert!(program.scratch_chunks <= verified.footprint.scratch_chunks);
            assert!(program.blocks.len() as u32 <= verified.footprint.blocks);
            let mut fused = program.clone();
            fuse_links(&mut fused, |_| true);
            assert_eq!(messages(&fused), messages(program));
        }
    }
}

/// Gives each message's link, whether it is sent, and its length.
fn messages(program: &Program) -> Vec<(Link, bool, u32)> {
    let mut messages = Vec::new();
    for (_, step) in program.steps() {
        messages.extend(step.incoming().map(|link| (link, false, step.count)));
        messages.extend(step.outgoing().map(|link| (link, true, step.count)));
    }
    messages.sort_unstable();
    messages
}

fn write_and_read(entry: &Entry, dialect: Dialect) {
    let Entry { verified, protocol, bytes, machine, layout, .. } = entry.clone();
    let heading = Heading { name: "fuzzed".into(), protocol, bytes, machine, layout, dialect };
    let Ok(text) = xml::write(&verified, &heading) else { return };
    let again = Document::read(text.as_bytes()).and_then(|read| read.verify(String::new()));
    let again = again.unwrap_or_else(|fault| panic!("{fault}, as written:\n{text}"));
    let meaning = |verified: &Verified| {
        (verified.plan.shape, verified.outcome.clone(), steps_without_waits(&verified.plan))
    };
    assert_eq!((meaning(&again.verified), again.protocol), (meaning(&verified), protocol));
    // Gather and scatter are written in sizes of one rank's part, and huge limits as none.
    let is_rounded =
        matches!(verified.plan.shape.collective, Collective::Gather | Collective::Scatter)
            || *entry.bytes.end() >= i64::MAX as u64;
    assert!(is_rounded || again.bytes == entry.bytes, "{:?}:\n{text}", entry.bytes);
}

/// A step's second wait is written as a step of its own.
fn steps_without_waits(plan: &Plan) -> Vec<(usize, u32, Step)> {
    let steps = plan.programs.iter().enumerate().flat_map(|(rank, program)| {
        let working = program.steps().filter(|(_, step)| !step.sources.is_empty());
        working.map(move |(id, step)| {
            (rank, id.block, Step { waits: [].into_iter().collect(), ..step.clone() })
        })
    });
    steps.collect()
}

const PLANS: [&str; 5] = [
    include_str!("../../../../examples/plans/allreduce_ring_4.xml"),
    include_str!("../../../../examples/plans/alltoall_pairs_4.xml"),
    include_str!("../../../../examples/plans/reduce_tree_4.xml"),
    r#"<algo coll="gather" ngpus="2" nchunksperloop="1" outofplace="1" minBytes="8" maxBytes="64">
<gpu id="0"><tb send="1"><step type="s" srcbuf="i" srcoff="0"/></tb></gpu>
<gpu id="1"><tb recv="0"><step type="r" dstbuf="o" dstoff="0"/>
<step type="cpy" srcbuf="i" srcoff="0" dstbuf="o" dstoff="1"/></tb></gpu></algo>"#,
    r#"<algo coll="custom" ngpus="2" nchunksperloop="2" machine="a"><oxccl_result version="1">
<sum cnt="2"><from gpu="0" ngpus="2" off="0"/><to gpu="1" off="0"/></sum></oxccl_result>
<gpu id="0"><tb send="1"><step type="s" srcbuf="i" srcoff="0" cnt="2"/></tb></gpu>
<gpu id="1"><tb recv="0"><step type="rrc" srcbuf="i" srcoff="0" dstbuf="o" dstoff="0" cnt="2"/>
</tb></gpu></algo>"#,
];

const CONFIG: &str = r#"<msccl_algos><load path="a&amp;b.xml" minBytes="8" maxBytes="0x40"
proto="LL" machine="NDv4"/><load path="c.xml"><note/></load></msccl_algos>"#;

pub fn seeds() -> Vec<Vec<u8>> {
    let utf16 = CONFIG.encode_utf16().flat_map(u16::to_le_bytes).collect();
    let sketches = crate::noise(300, 60).map(|bytes| [&[sketch::MARK], &bytes[..]].concat());
    PLANS.into_iter().chain([CONFIG]).map(Vec::from).chain([utf16]).chain(sketches).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_seeds_reach_lowering() {
        let sound: Vec<_> = seeds().iter().map(|seed| run(seed)).collect();
        let (plans, others) = sound.split_at(PLANS.len());
        assert!(!plans.contains(&false));
        assert!(others.iter().filter(|&&is_sound| is_sound).count() > 30);
        assert!(xml::read_config(CONFIG.as_bytes()).unwrap().iter().all(Result::is_ok));
    }
}
