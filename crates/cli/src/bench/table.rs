//! The table, in the layout of nccl-tests so that scripts which read one read the other.

use std::fmt;
use std::io::{self, Write};

use oxccl_plan::DataType;
use oxccl_plan::Protocol;

use super::workload::{Operation, Workload};

/// The names are indexed by [`DataType`].
const TYPE_NAMES: [&str; DataType::ALL.len()] = [
    "int8", "uint8", "int32", "uint32", "int64", "uint64", "half", "float", "double", "bfloat16",
    "f8e4m3", "f8e5m2",
];

pub fn parse_type(text: &str) -> Result<DataType, String> {
    let found = TYPE_NAMES.iter().position(|name| name.eq_ignore_ascii_case(text));
    found.map(|at| DataType::ALL[at]).ok_or_else(|| format!("expected {}", TYPE_NAMES.join(", ")))
}

const HEADING: &str = "\
#                                                          out-of-place                        in-place
#       size         count      type  redop  root       time   algbw   busbw #wrong       time   algbw   busbw #wrong  algorithm  protocol
#        (B)    (elements)                              (us)  (GB/s)  (GB/s)              (us)  (GB/s)  (GB/s)";

pub fn write_heading(
    out: &mut dyn Write,
    operation: Operation,
    ranks: u32,
    on_gpu: bool,
) -> io::Result<()> {
    let memory = if on_gpu { "GPU" } else { "host" };
    writeln!(out, "# {operation} over {ranks} ranks, on {memory} memory\n{HEADING}")
}

pub struct Measurement {
    /// The time of one call, as the mean over the ranks.
    pub seconds: f64,
    /// How far the slowest and the fastest round lie apart, as a share of that time.
    pub spread: f64,
    /// Elements, over all ranks.
    pub wrong: u64,
}

pub struct Row<'a> {
    pub workload: &'a Workload,
    /// Out of place, then in place.
    pub measurements: [Measurement; 2],
    pub algorithm: String,
    pub protocol: Option<Protocol>,
}

impl fmt::Display for Row<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let workload = self.workload;
        let (bytes, count) = (workload.bytes(), workload.count);
        let data_type = TYPE_NAMES[workload.data_type as usize];
        let operator = if workload.reduces() { "sum" } else { "none" };
        let root = if workload.is_rooted() { i64::from(workload.root) } else { -1 };
        write!(f, "{bytes:12} {count:13} {data_type:>9} {operator:>6} {root:5}")?;
        for Measurement { seconds, wrong, .. } in &self.measurements {
            let (micros, bandwidth) = (seconds * 1e6, bytes as f64 / seconds / 1e9);
            let bus = bandwidth * workload.operation.bus_factor(workload.ranks);
            write!(f, " {micros:10.2} {bandwidth:7.2} {bus:7.2} {wrong:6}")?;
        }
        write!(f, "  {}  {}", self.algorithm, self.protocol.map_or("-", Protocol::name))
    }
}
