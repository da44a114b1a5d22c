//! The links of the topologies that `oxccl.lang` knows by name.

use oxccl_plan::topology::Pattern;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// Gives the bandwidth between each two ranks.
#[pyfunction]
pub fn named_links(name: &str, ranks: usize) -> PyResult<Vec<Vec<u32>>> {
    let unknown = || PyValueError::new_err(format!("no topology is called {name}"));
    let pattern = Pattern::named(name).ok_or_else(unknown)?;
    let row = |a| (0..ranks).map(|b| pattern.bandwidth(ranks, a, b)).collect();
    Ok((0..ranks).map(row).collect())
}
