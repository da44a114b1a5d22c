//! What `oxccl.registry` needs to know of plans.

use oxccl_plan::registry::{self, Rule};
use oxccl_plan::xml::Document;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;

/// An entry of the built-in registry.
#[derive(IntoPyObject)]
pub struct Builtin {
    name: String,
    machine: String,
    collective: &'static str,
    hosts: Hosts,
    first_size: u64,
    last_size: u64,
    protocol: &'static str,
    priority: i32,
}

/// Called with a number of machines, says whether the entry serves it.
#[pyclass(frozen, module = "oxccl._native")]
struct Hosts(registry::HostCounts);

#[pymethods]
impl Hosts {
    fn __call__(&self, hosts: u32) -> bool {
        self.0.contains(hosts)
    }
}

#[pyfunction]
pub fn builtin_plans() -> Vec<Builtin> {
    let describe = |rule: Rule| Builtin {
        name: rule.to_string(),
        machine: rule.scope.machine.unwrap_or_default(),
        collective: rule.offer.collective().name(),
        hosts: Hosts(rule.scope.hosts),
        first_size: *rule.scope.bytes.start(),
        last_size: *rule.scope.bytes.end(),
        protocol: rule.offer.protocol().name(),
        priority: rule.priority,
    };
    registry::default_entries().into_iter().map(describe).collect()
}

/// Takes the priorities of rules in the order of their registration, and gives the rules' places in
/// the order in which selection tries them.
#[pyfunction]
pub fn ranking(priorities: Vec<i32>) -> Vec<usize> {
    let mut places = Vec::from_iter(0..priorities.len());
    registry::rank_by(&mut places, |&place| priorities[place]);
    places
}

/// Verifies the contents of a plan file, and gives its collective.
#[pyfunction]
pub fn verified_collective(py: Python<'_>, file: &[u8]) -> PyResult<&'static str> {
    let entry = py.detach(|| Document::read(file)?.verify(String::new()));
    let entry = entry.map_err(|fault| PyValueError::new_err(fault.to_string()))?;
    Ok(entry.verified.plan.shape.collective.name())
}
