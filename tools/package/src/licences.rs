//! The licences of the crates that are linked into the programs and the library.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// Those that ask no more of our users than ours do.
const ALLOWED: [&str; 7] = [
    "MIT",
    "Apache-2.0",
    "0BSD",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "Unicode-3.0",
    "Zlib",
];

/// Takes SPDX's `(A OR B) AND C`, and the older `A/B`.
fn is_allowed(expression: &str) -> bool {
    expression.split(" AND ").all(|choice| {
        let choice = choice.trim_matches(['(', ')']).replace('/', " OR ");
        choice
            .split(" OR ")
            .any(|licence| ALLOWED.contains(&licence))
    })
}

fn cargo(line: &str) -> Result<String> {
    let output = Command::new(env!("CARGO"))
        .args(line.split(' '))
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .output()?;
    ensure!(
        output.status.success(),
        "{}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// Each licence text once, after the crates that have it. It fails on a licence that is not allowed.
pub fn notices() -> Result<String> {
    let tree =
        cargo("tree --locked --package softroce-verbs --edges normal --prefix none --format {p}")?;
    let linked = BTreeSet::from_iter(
        tree.lines()
            .map(|line| Vec::from_iter(line.split(' ').take(2)).join(" ")),
    );
    let metadata: Value = serde_json::from_str(&cargo("metadata --locked --format-version 1")?)?;
    let (mut list, mut texts) = (String::new(), BTreeMap::<String, Vec<String>>::new());
    for package in metadata["packages"].as_array().context("no packages")? {
        let field = |name: &str| package[name].as_str().unwrap_or("none");
        let name = format!("{} v{}", field("name"), field("version"));
        if !linked.contains(&name) {
            continue;
        }
        ensure!(
            is_allowed(field("license")),
            "{name} has the licence {}",
            field("license")
        );
        list += &format!("{name}: {}\n", field("license"));
        for entry in fs::read_dir(Path::new(field("manifest_path")).with_file_name(""))? {
            let entry = entry?;
            if entry
                .file_name()
                .to_string_lossy()
                .to_uppercase()
                .starts_with("LICEN")
                && entry.path().is_file()
            {
                texts
                    .entry(fs::read_to_string(entry.path())?)
                    .or_default()
                    .push(name.clone());
            }
        }
    }
    let texts = texts
        .into_iter()
        .map(|(text, names)| format!("\n==== {}\n\n{text}", names.join(", ")));
    Ok(format!(
        "softroce and the crates in it:\n\n{list}{}",
        String::from_iter(texts)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_allowed_choice_is_needed_in_every_part() {
        assert!(
            ["MIT/Apache-2.0", "(MIT OR GPL-2.0) AND Zlib"]
                .into_iter()
                .all(is_allowed)
        );
        assert!(
            !["GPL-2.0", "MIT AND GPL-2.0", "none"]
                .into_iter()
                .any(is_allowed)
        );
    }
}
