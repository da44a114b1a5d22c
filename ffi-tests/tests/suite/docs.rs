//! The pages that quote the source: `troubleshooting.md` its messages, `failure-tests.md` its tests.

use std::fs;
use std::path::{Path, PathBuf};

use oxccl_ffi_tests::repository;

/// Stands for the part of a message that varies.
const GAP: char = '…';

/// Each Rust file under these folders, by its path in the repository.
fn sources(folders: &[&str]) -> Vec<(String, String)> {
    let (mut pending, mut found): (Vec<PathBuf>, _) =
        (folders.iter().map(|folder| repository().join(folder)).collect(), Vec::new());
    while let Some(path) = pending.pop() {
        if path.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let name = path.strip_prefix(repository()).map(Path::display).unwrap().to_string();
            found.push((name, fs::read_to_string(&path).unwrap()));
        }
    }
    found
}

/// What stands between backticks in the column with this heading, in all tables of a page.
fn quoted(page: &str, heading: &str) -> Vec<String> {
    let page = fs::read_to_string(repository().join("docs").join(page)).unwrap();
    let (mut column, mut quotes) = (None, Vec::new());
    for line in page.lines() {
        let mut cells = line.split('|').map(str::trim);
        match column.filter(|_| line.starts_with('|')) {
            Some(at) => quotes
                .extend(cells.nth(at).unwrap().split('`').skip(1).step_by(2).map(String::from)),
            None => column = cells.position(|cell| cell == heading),
        }
    }
    assert!(!quotes.is_empty());
    quotes
}

/// A string in the product's source.
struct Literal {
    file: String,
    /// The code since the string before it, without spaces.
    lead: String,
    text: String,
}

impl Literal {
    fn all() -> Vec<Self> {
        let is_product = |file: &str| !file.contains("tests") && !file.contains("gpusim");
        let files = sources(&["src", "crates"]).into_iter().filter(|(file, _)| is_product(file));
        files.flat_map(|(file, source)| Self::in_source(&file, &source)).collect()
    }

    fn in_source(file: &str, source: &str) -> Vec<Self> {
        let lines =
            source.split("#[cfg(test)]\nmod tests {").next().unwrap().lines().map(str::trim);
        let code = lines.filter(|line| !line.starts_with("//")).collect::<Vec<_>>().join("\n");
        let code = code.replace("\\\\", "").replace("\\\n", "");
        let code = code.replace("'\"'", "").replace("\\\"", "'");
        let (mut rest, mut found) = (code.as_str(), Vec::new());
        while let Some((lead, start)) = rest.split_once('"') {
            let end = if lead.ends_with("r#") { "\"#" } else { "\"" };
            let Some((text, after)) = start.split_once(end) else { break };
            let lead: String = lead.split_whitespace().collect();
            let lead = lead.trim_end_matches("format!(").trim_end_matches("format_args!(");
            let prefix = if lead.ends_with("or_cannot(") { "cannot " } else { "" };
            found.push(Self {
                file: file.into(),
                lead: lead.into(),
                text: [prefix, text].concat(),
            });
            rest = after;
        }
        found
    }

    fn has(&self, quote: &str) -> bool {
        let pass = |rest, part| str::split_once(rest, part).map(|(_, after)| after);
        quote.split(GAP).try_fold(self.text.as_str(), pass).is_some()
    }

    /// Bad arguments and bugs have one entry for all. Nor does text count that only passes another on.
    fn needs_entry(&self) -> bool {
        let follows = |leads: &[&str]| leads.iter().any(|lead| self.lead.ends_with(lead));
        let is_warning = follows(&["warn!(", "warn(", "warn_once(", "Warning(", "warning="]);
        let is_error =
            follows(&["Cuda,", "System,", "InvalidUsage,", "Remote,", "Timeout,", "message="]);
        // Where lending fails, the data is copied instead.
        let can_reach_a_user = self.file.starts_with("src") && !self.file.contains("/loans/");
        let words = self.text.split(' ').filter(|word| !word.contains('{')).count();
        is_warning && words > 0 || is_error && words > 1 && can_reach_a_user
    }
}

#[test]
fn troubleshooting_quotes_real_messages_and_misses_none() {
    let (quotes, literals) = (quoted("troubleshooting.md", "Message"), Literal::all());
    let is_real = |quote: &&String| literals.iter().any(|literal| literal.has(quote));
    let stale: Vec<_> = quotes.iter().filter(|quote| !is_real(quote)).collect();

    let needy: Vec<_> = literals.iter().filter(|literal| literal.needs_entry()).collect();
    assert!(needy.len() > 50, "only {} messages were recognised", needy.len());
    let missed = needy.iter().filter(|literal| !quotes.iter().any(|quote| literal.has(quote)));
    let missed: Vec<_> =
        missed.map(|Literal { file, text, .. }| format!("{file}: {text}")).collect();
    assert!(
        stale.is_empty() && missed.is_empty(),
        "docs/troubleshooting.md quotes what the source lacks: {stale:#?}\nand lacks: {missed:#?}"
    );
}

#[test]
fn the_table_of_failures_names_real_tests() {
    let sources = sources(&["src", "crates", "ffi-tests/tests"]);
    let is_real = |test: &&String| {
        let (module, name) = test.rsplit_once("::").unwrap();
        let module = format!("/{}", module.replace("::", "/"));
        let forms =
            ["#[test]\nfn {}()", "guest\"]\nfn {}()", "#[test]\n    fn {}()", "fn {}(executor"];
        let has_it =
            |source: &str| forms.iter().any(|form| source.contains(&form.replace("{}", name)));
        sources.iter().any(|(file, source)| file.contains(&module) && has_it(source))
    };
    let tests = quoted("failure-tests.md", "Tests");
    let stale: Vec<_> = tests.iter().filter(|test| !is_real(test)).collect();
    assert!(stale.is_empty(), "docs/failure-tests.md names tests that do not exist: {stale:#?}");
}
