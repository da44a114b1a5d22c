//! Lists what the interpreter would refuse in PTX files: `cargo run -p gpusim-ptx --example check FILE...`

use std::process::ExitCode;

fn main() -> std::io::Result<ExitCode> {
    let mut status = ExitCode::SUCCESS;
    for path in std::env::args().skip(1) {
        let module = gpusim_ptx::Module::parse(std::fs::read_to_string(&path)?);
        for error in module.map_or_else(|error| vec![error], |module| module.check()) {
            eprintln!("{path}: {error}");
            status = ExitCode::FAILURE;
        }
    }
    Ok(status)
}
