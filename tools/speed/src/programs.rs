//! The C, Verilog and Python programs in `programs/`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::process::{command, output};

/// A file of the source tree, from `programs/`.
pub fn source(name: &str) -> PathBuf {
    (Path::new(env!("CARGO_MANIFEST_DIR")).join("programs")).join(name)
}

/// Compiles NAME.c into `folder`.
pub fn compile(compiler: &str, name: &str, libraries: &str, folder: &Path) -> Result<PathBuf> {
    let (mut compiler, program) = (command(compiler), folder.join(name));
    compiler.arg(source(&format!("{name}.c")));
    compiler.args(["-O2", "-o"]).arg(&program);
    output(compiler.args(libraries.split_whitespace()))?;
    Ok(program)
}

/// The number on the line that begins with `name`.
pub fn figure(report: &str, name: &str) -> Result<f64> {
    let value = |line: &str| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok();
    (report.lines().find_map(value)).with_context(|| format!("there is no {name} in:\n{report}"))
}
