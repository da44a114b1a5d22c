//! The compiler, and the XML that is written for what it makes.

mod passes;
mod random;
mod written;

use std::sync::Arc;

use oxccl_plan::catalog::Verified;
use oxccl_plan::compile::{Builder, Hints, Span};
use oxccl_plan::xml::{self, Document, Heading};
use oxccl_plan::{Collective, Placement, Shape};

/// Writes a plan as XML, and gives what the reader and the verifier make of that.
fn reread(verified: &Verified) -> Arc<Verified> {
    let text = xml::write(verified, &Heading::new("test")).unwrap();
    let entry = Document::read(text.as_bytes()).unwrap().verify(String::new());
    entry.unwrap_or_else(|fault| panic!("{fault}\n{text}")).verified
}

fn builder(collective: Collective, ranks: u32, chunks: u32, placement: Placement) -> Builder {
    let shape = Shape { collective, ranks, chunks_per_segment: chunks, root: 0 };
    Builder::new(shape, placement).unwrap()
}

/// A custom program on three ranks that leaves rank 0's first chunk plus rank 1's second on rank 2.
fn sum_of_two() -> Builder {
    let mut builder = builder(Collective::Custom, 3, 2, Placement::OutOfPlace);
    builder.copy(Span::input(0, 0), Span::output(2, 1), Hints::default()).unwrap();
    builder.reduce(Span::input(1, 1), Span::output(2, 1), Hints::default()).unwrap();
    builder
}
