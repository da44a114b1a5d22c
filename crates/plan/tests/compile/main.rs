//! The compiler, and the XML that is written for what it makes.

mod random;

use std::sync::Arc;

use oxccl_plan::catalog::Verified;
use oxccl_plan::xml::{self, Document, Heading};

/// Writes a plan as XML, and gives what the reader and the verifier make of that.
fn reread(verified: &Verified) -> Arc<Verified> {
    let text = xml::write(verified, &Heading::new("test")).unwrap();
    let entry = Document::read(text.as_bytes()).unwrap().verify(String::new());
    entry.unwrap_or_else(|fault| panic!("{fault}\n{text}")).verified
}
