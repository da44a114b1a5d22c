//! The XML of each dialect, and the result that a custom plan states.

use std::sync::Arc;

use oxccl_plan::catalog::{Entry, Verified};
use oxccl_plan::compile::{Hints, Options, Span};
use oxccl_plan::topology::HostLayout;
use oxccl_plan::verify::Fault;
use oxccl_plan::xml::{self, Dialect, Document, Heading};
use oxccl_plan::{Block, Buffer, Collective, Operand, Placement, Plan, Program, Protocol, Step};

use crate::{builder, sum_of_two};

fn read(text: &str) -> Result<Entry, Fault> {
    Document::read(text.as_bytes())?.verify(String::new())
}

/// On two ranks, in place.
fn compiled(collective: Collective) -> Verified {
    let mut program = builder(collective, 2, 1, Placement::InPlace);
    let hints = Hints::default();
    match collective {
        Collective::Gather => program.copy(Span::input(1, 0), Span::output(0, 1), hints).unwrap(),
        _ => (0..2).for_each(|rank| {
            program.reduce(Span::input(1 - rank, rank), Span::output(rank, 0), hints).unwrap()
        }),
    }
    program.compile(&Options::default()).unwrap()
}

#[test]
fn each_dialect_gets_its_own_first_tag() {
    let tag = |dialect, bytes| {
        let heading = Heading { dialect, bytes, ..Heading::new("<a & \"b\">\n") };
        let text = xml::write(&compiled(Collective::ReduceScatter), &heading).unwrap();
        let start =
            r#"<algo name="_a _ _b___" proto="Simple" nchannels="1" nchunksperloop="2" ngpus="2" "#;
        text.lines().next().unwrap().strip_prefix(start).unwrap().to_owned()
    };
    let later = r#"coll="reducescatter" inplace="1" outofplace="0""#;
    let earlier = r#"coll="reduce_scatter" inplace="1""#;
    assert_eq!(tag(Dialect::Oxccl, 0..=u64::MAX), format!(r#"{later} minBytes="0" maxBytes="0">"#));
    assert_eq!(tag(Dialect::Rccl, 8..=99), format!(r#"{later} minBytes="8" maxBytes="99">"#));
    assert_eq!(tag(Dialect::Msccl, 8..=99), format!(r#"{earlier} minBytes="8" maxBytes="100">"#));
    assert_eq!(tag(Dialect::Msccl, 0..=u64::MAX), format!(r#"{earlier} minBytes="0">"#));
}

#[test]
fn a_heading_reads_back_as_written() {
    let cases =
        [Dialect::Oxccl, Dialect::Msccl, Dialect::Rccl].map(|d| (Collective::ReduceScatter, d));
    for (collective, dialect) in cases.into_iter().chain([(Collective::Gather, Dialect::Rccl)]) {
        let (verified, machine) = (compiled(collective), Some("ndv4".to_owned()));
        let heading = Heading {
            protocol: Protocol::LL,
            bytes: 64..=4096,
            machine,
            layout: HostLayout::parse("2x1", 2, dialect == Dialect::Rccl).map(Arc::new),
            dialect,
            name: "x".into(),
        };
        let entry = read(&xml::write(&verified, &heading).unwrap()).unwrap();
        assert_eq!(entry.verified.plan, verified.plan);
        assert_eq!(
            (entry.protocol, entry.bytes, entry.machine, entry.layout),
            (Protocol::LL, heading.bytes, heading.machine, heading.layout)
        );
    }
}

#[test]
fn what_a_dialect_cannot_hold_is_refused() {
    let refusal = |verified: &Verified, dialect| {
        xml::write(verified, &Heading { dialect, ..Heading::new("x") }).unwrap_err().to_string()
    };
    assert_eq!(
        refusal(&compiled(Collective::Gather), Dialect::Msccl),
        "the msccl dialect has no gather plans"
    );
    let many = sum_of_two().compile(&Options { instances: 33, ..Options::default() }).unwrap();
    assert_eq!(refusal(&many, Dialect::Rccl), "the rccl dialect has no custom plans");
    assert_eq!(
        refusal(&many, Dialect::Msccl),
        "rank 0 has 33 channels, but the limit is 32 in the msccl dialect"
    );

    let outputs = [0, 1].map(|index| Operand::local(Buffer::Output, index));
    let fan_out = Block::from_iter([Step::new([Operand::local(Buffer::Input, 0)], outputs)]);
    let shape = builder(Collective::Custom, 1, 2, Placement::OutOfPlace).shape();
    let plan = Plan { shape, programs: vec![Program { blocks: vec![fan_out], scratch_chunks: 0 }] };
    let verified = Verified::new(plan, &[Placement::OutOfPlace]).unwrap();
    assert_eq!(
        refusal(&verified, Dialect::Oxccl),
        "rank 0 has a step that is of none of MSCCL's types"
    );
}

#[test]
fn a_stated_result_is_proved() {
    let verified = sum_of_two().compile(&Options::default()).unwrap();
    let text = xml::write(&verified, &Heading::new("x")).unwrap();
    let result = r#"  <oxccl_result version="1">
    <sum cnt="1">
      <from gpu="0" ngpus="1" off="0"/>
      <from gpu="1" ngpus="1" off="1"/>
      <to gpu="2" ngpus="1" off="1"/>
    </sum>
  </oxccl_result>
"#;
    assert!(text.contains(result), "{text}");
    assert_eq!(read(&text).unwrap().verified.outcome, verified.outcome);
    assert!(!read(&text.replace(result, "")).unwrap().verified.checked);

    let to = r#"<to gpu="2" ngpus="1" off="1"/>"#;
    for (old, new, cause) in [
        (
            r#"type="rrc""#,
            r#"type="r""#,
            "leaves rank 1's i[1] in o[1], which should hold rank 0's i[0] + rank 1's i[1]",
        ),
        (to, r#"<to gpu="1" ngpus="2" off="1"/>"#, "no step writes o[1]"),
        (
            result,
            r#"<oxccl_result version="1"/>"#,
            "in o[1], which should hold what it held before",
        ),
        (to, &to.repeat(2), "names o[1] twice"),
        (to, r#"<to gpu="2" ngpus="2" off="1"/>"#, "but there are 3 ranks of 2 chunks"),
        (r#"<sum cnt="1">"#, r#"<sum cnt="4294967295">"#, "but there are 3 ranks of 2 chunks"),
        (to, "", "a <sum> needs a <from>, a <to>"),
        ("<to ", "<too ", "<too> is not a <from> or <to>"),
        (
            r#"version="1""#,
            r#"version="2""#,
            "is not a version of <oxccl_result> that this oxccl reads",
        ),
        (result, &result.repeat(2), "states its result twice"),
        (r#"coll="custom""#, r#"coll="allreduce""#, "that of allreduce is fixed"),
    ] {
        let fault = read(&text.replace(old, new)).unwrap_err().to_string();
        assert!(fault.contains(cause), "{fault}");
    }
}
