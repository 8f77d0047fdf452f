//! Makes what `softroce run` loads into programs.
//!
//! `cargo install` and a wheel take only programs, so there the C library travels inside. It depends on this
//! crate, so a second cargo has to build it. A debug build skips that without the feature `embed`, and looks
//! beside itself.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const LIBRARY: &str = "libsoftroce_verbs.so";

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if !cfg!(feature = "cli") {
        return;
    }
    let out = PathBuf::from(variable("OUT_DIR"));
    link_cm_name(&out);
    let library = match carries_library() {
        true => fs::read(build_library(&out)).expect("cargo has built it"),
        false => Vec::new(),
    };
    fs::write(out.join(LIBRARY), library).expect("OUT_DIR is writable");
}

fn variable(name: &str) -> String {
    env::var(name).expect("cargo sets it")
}

fn run(command: &mut Command) {
    let status = command.status();
    assert!(
        status.as_ref().is_ok_and(|status| status.success()),
        "{command:?}: {status:?}"
    );
}

/// A library with no code. It has librdmacm's name and versions, so the loader looks for no other.
fn link_cm_name(out: &Path) {
    let versions = String::from_iter((0..16).map(|minor| format!("RDMACM_1.{minor} {{}};\n")));
    fs::write(out.join("cm.map"), versions).expect("OUT_DIR is writable");
    let mut linker = Command::new(env::var("RUSTC_LINKER").unwrap_or("cc".into()));
    linker.args("-shared -nostdlib -s -x c /dev/null -o cm-name.so".split(' '));
    run((linker.arg("-Wl,-soname,librdmacm.so.1,--version-script=cm.map")).current_dir(out));
}

fn carries_library() -> bool {
    let is_release = cfg!(feature = "default") && variable("PROFILE") == "release";
    (cfg!(feature = "embed") || is_release) && !cfg!(clippy) && Path::new("crates/ibverbs").is_dir()
}

fn build_library(out: &Path) -> PathBuf {
    for source in ["src", "crates", "Cargo.toml", "Cargo.lock"] {
        println!("cargo::rerun-if-changed={source}");
    }
    let (target, profile) = (variable("TARGET"), variable("PROFILE"));
    let mut cargo = Command::new(variable("CARGO"));
    cargo.args(["build", "--package", "softroce-verbs", "--target", &target]);
    cargo.args((profile == "release").then_some("--release"));
    // The first cargo has locked its own folders.
    cargo.env("CARGO_TARGET_DIR", out.join("target"));
    cargo.env("CARGO_BUILD_BUILD_DIR", out.join("target"));
    run(cargo.env("CARGO_PROFILE_DEV_DEBUG", "false"));
    (out.join("target").join(target).join(profile)).join(LIBRARY)
}
