//! The commands of the README and the manual, and their links.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::bench::{DECLARED, RESPONDER, Responder};
use softroce_testing::namespace::{in_namespace, ip, veth};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
const PEER: &str = "198.18.0.1";
const TUTORIAL: &str = "docs/getting-started.md";

/// The `PATH` with the programs under test first.
fn search_path() -> String {
    let programs = Path::new(RESPONDER).parent().unwrap();
    format!("{}:{}", programs.display(), std::env::var("PATH").unwrap())
}

fn pages() -> Vec<(PathBuf, String)> {
    let manual = fs::read_dir(Path::new(ROOT).join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"));
    let all = manual.chain([Path::new(ROOT).join("README.md")]);
    all.map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

/// The lines of its shell blocks, and of transcripts those after a prompt.
fn commands(page: &str) -> impl Iterator<Item = &str> {
    page.split("```").skip(1).step_by(2).flat_map(|block| {
        let lines = block.lines().skip(1);
        lines.filter_map(move |line| {
            if block.starts_with("sh\n") {
                Some(line)
            } else {
                line.strip_prefix("$ ")
            }
        })
    })
}

/// The line as it can run here, if it is one of the two programs'. `softroce run` and `--sim` have
/// their own tests, and `.ci/run` runs the scripts and the cargo commands.
fn localised(line: &str) -> Option<String> {
    let line = line
        .split(" #")
        .next()?
        .trim()
        .trim_start_matches("sudo ")
        .trim_end_matches(" &")
        .replace("cargo run --", "softroce");
    let words = line.split(' ').map(|word| match word {
        "IF" | "eth0" | "ens106f0np0" => "far",
        "192.0.2.7" | "198.18.0.2" => PEER,
        word => word,
    });
    let line = Vec::from_iter(words).join(" ");
    match line.split(' ').take(2).collect::<Vec<_>>()[..] {
        _ if line.contains(" --sim ") => None,
        ["softroce-responder", _] => Some(format!("{line} --ring 4M --duration 10ms")),
        ["softroce", "bench"] => Some(format!("{line} -n 10 -u 20")),
        ["softroce", "ping"] => Some(format!("{line} -C 2")),
        ["softroce", "probe"] => Some(format!("{line} --case write-only --wait 20s")),
        ["softroce", "run"] => None,
        ["softroce", _] => Some(line),
        _ => None,
    }
}

#[softroce_testing::needs(namespaces)]
#[test]
fn every_command_runs() {
    in_namespace(|| {
        veth();
        ip("address add 198.18.0.2/24 dev far");
        let folder = tempfile::tempdir().unwrap();
        for (name, fixture) in [
            ("capture.pcap", "/forms/plain.pcap"),
            ("ila.csv", "/forms/ila.csv"),
            ("hex-lines.txt", "/forms/hex-lines.txt"),
            ("fixtures", ""),
        ] {
            std::os::unix::fs::symlink(
                format!("{ROOT}/fixtures{fixture}"),
                folder.path().join(name),
            )
            .unwrap();
        }
        let pages = pages();
        let lines = Vec::from_iter(
            pages
                .iter()
                .filter(|(path, _)| !path.ends_with(TUTORIAL))
                .flat_map(|(_, page)| commands(page))
                .filter_map(localised),
        );
        assert!(lines.len() >= 15, "{lines:?}");
        for line in lines {
            let numbers = if line.contains("--qp") { DECLARED } else { "" };
            let _peer = line
                .contains(PEER)
                .then(|| Responder::start(&format!("--ip {PEER} --quiet {numbers}")));
            let _local_peer = line
                .contains("127.0.0.1")
                .then(|| Responder::start_in(tempfile::tempdir().unwrap(), "--iface lo --quiet"));
            let output = Command::new("sh")
                .args(["-c", &line])
                .env("PATH", search_path())
                .current_dir(&folder)
                .output()
                .unwrap();
            // A responder hears nothing here, and one example shows a faulty capture.
            let expected = if line.starts_with("softroce-responder") {
                3
            } else {
                i32::from(line.contains("truncated"))
            };
            assert_eq!(output.status.code(), Some(expected), "{line}: {output:?}");
        }
    });
}

#[test]
fn the_tutorial_prints_what_it_shows() {
    let folder = tempfile::tempdir().unwrap();
    for name in ["sender.py", "responder.toml"] {
        let example = Path::new(ROOT).join("examples/getting-started").join(name);
        fs::copy(example, folder.path().join(name)).unwrap();
    }
    let page = fs::read_to_string(Path::new(ROOT).join(TUTORIAL)).unwrap();
    let transcripts = page
        .split("```")
        .filter_map(|block| block.strip_prefix("console"));
    let mut statuses = Vec::new();
    for step in transcripts.flat_map(|block| block.split("\n$ ").skip(1)) {
        let mut shown = step.lines();
        let command = shown.next().unwrap();
        let output = Command::new("sh")
            .args(["-c", command])
            .env("PATH", search_path())
            .current_dir(&folder)
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&output.stdout);
        let mut printed = text.lines();
        for line in shown.filter(|line| *line != "...") {
            assert!(
                printed.any(|printed| printed == line),
                "{command} does not print\n{line}\nbut\n{text}"
            );
        }
        statuses.push(output.status.code().unwrap());
    }
    // Only `check` and `decode` of the unfixed sender fail.
    assert_eq!(statuses, [0, 1, 1, 0, 0, 0, 0, 0, 0]);
}

#[test]
fn every_link_and_script_is_there() {
    let anchor = |heading: &str| {
        heading
            .trim_start_matches(['#', ' '])
            .to_lowercase()
            .replace(['`', ',', '\'', '.', '(', ')'], "")
            .replace(' ', "-")
    };
    for (path, page) in pages() {
        for link in page
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next())
        {
            let (file, place) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                path.clone()
            } else {
                path.with_file_name(file)
            };
            let has_place = || {
                fs::read_to_string(&target)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == place)
            };
            assert!(
                target.exists() && (place.is_empty() || has_place()),
                "{}: {link}",
                path.display()
            );
        }
        for script in commands(&page)
            .filter_map(|line| line.split(' ').next())
            .filter(|word| word.starts_with("tools/"))
        {
            assert!(
                Path::new(ROOT).join(script).is_file(),
                "{}: {script}",
                path.display()
            );
        }
    }
}
