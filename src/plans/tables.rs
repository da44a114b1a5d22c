//! The rules that `OXCCL_PLANS` adds to the built-in registry.

use std::ffi::OsStr;
use std::path::Path;

use oxccl_plan::registry::{self, Rule};
use oxccl_plan::verify::Fault;

use super::file::PlanFile;
use super::{Loader, Rejected};

/// Leaves out the built-in registry.
const NONE: &str = "none";

impl Loader {
    /// `list` has tables, names of the registry's entries and `none`, with colons between.
    pub(super) fn add_rules(&mut self, list: Option<&OsStr>) {
        let items = list.into_iter().flat_map(std::env::split_paths);
        let (none, items): (Vec<_>, Vec<_>) = items
            .filter(|item| !item.as_os_str().is_empty())
            .partition(|item| item.as_os_str().eq_ignore_ascii_case(NONE));
        let mut rules = if none.is_empty() { registry::default_entries() } else { Vec::new() };
        for item in items {
            match item.to_str().and_then(registry::entry) {
                Some(named) => {
                    rules.retain(|rule| rule.name != named.name);
                    rules.push(Rule { priority: i32::MAX, ..named });
                }
                None => self.read_table(&item, &mut rules),
            }
        }
        registry::rank(&mut rules);
        self.loaded.rules = rules;
    }

    fn read_table(&mut self, table: &Path, rules: &mut Vec<Rule>) {
        let is_bare_name = table.extension().is_none() && table.parent() == Some(Path::new(""));
        let file = match PlanFile::open(table) {
            Err(_) if is_bare_name && !table.exists() => {
                Err(Fault::invalid("it is neither a file nor a name in `oxccl plans list`"))
            }
            file => file.and_then(PlanFile::read_all),
        };
        let rows = file.and_then(|file| registry::read_table(&file));
        for row in rows.unwrap_or_else(|reason| vec![Err(reason)]) {
            match row {
                Ok(row) => rules
                    .extend(row.rule(|path| self.read(&table.with_file_name("").join(path), None))),
                Err(reason) => self.loaded.rejected.push(Rejected::new(table, reason)),
            }
        }
    }
}
