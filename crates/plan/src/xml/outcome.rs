//! `<oxccl_result>`: the result that a custom plan is meant to have. MSCCL skips the element.

use std::fmt::{self, Write};

use super::markup::{Attribute, Element, Scanner};
use crate::outcome::{Outcome, Run, Sum};
use crate::verify::Fault;

pub const ELEMENT: &str = "oxccl_result";
const VERSION: u32 = 1;

pub fn read(scanner: &mut Scanner, result: &Element) -> Result<Outcome, Fault> {
    let [version] = result.attributes(["version"])?;
    if version.required(Attribute::number::<u32>)? != VERSION {
        let cause =
            format!("is not a version of <{ELEMENT}> that this oxccl reads: only {VERSION} is");
        return Err(version.fault(cause));
    }
    let mut sums = Vec::new();
    while let Some(element) = scanner.child_among(result, &["sum"])? {
        let [count] = element.attributes(["cnt"])?;
        let count = count.number()?.unwrap_or(1);
        let mut sum = Sum { count, inputs: Vec::new(), outputs: Vec::new() };
        while let Some(part) = scanner.child_among(&element, &["from", "to"])? {
            let side = if part.is("from") { &mut sum.inputs } else { &mut sum.outputs };
            side.push(read_run(&part)?);
            scanner.skip_children(&part)?;
        }
        if sum.count == 0 || sum.inputs.is_empty() || sum.outputs.is_empty() {
            return Err(element.fault("a <sum> needs a <from>, a <to> and a cnt of at least 1"));
        }
        sums.push(sum);
    }
    Ok(Outcome { sums })
}

fn read_run(element: &Element) -> Result<Run, Fault> {
    let [gpu, ngpus, off] = element.attributes(["gpu", "ngpus", "off"])?;
    let first: u32 = gpu.required(Attribute::number)?;
    let ranks = first..first.saturating_add(ngpus.number()?.unwrap_or(1));
    Ok(Run { ranks, index: off.required(Attribute::number)? })
}

pub fn write(text: &mut String, outcome: &Outcome) -> fmt::Result {
    writeln!(text, r#"  <{ELEMENT} version="{VERSION}">"#)?;
    for sum in &outcome.sums {
        writeln!(text, r#"    <sum cnt="{}">"#, sum.count)?;
        for (name, runs) in [("from", &sum.inputs), ("to", &sum.outputs)] {
            for Run { ranks, index } in runs {
                let (gpu, ngpus) = (ranks.start, ranks.len());
                writeln!(text, r#"      <{name} gpu="{gpu}" ngpus="{ngpus}" off="{index}"/>"#)?;
            }
        }
        writeln!(text, "    </sum>")?;
    }
    writeln!(text, "  </{ELEMENT}>")
}
