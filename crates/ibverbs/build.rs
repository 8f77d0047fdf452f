//! Turns the tables in `symbols` into a version script and a jump per symbol.
//!
//! `#[no_mangle]` would put the names in rustc's own version script, which leaves them unversioned.
//!
//! In a table, a line at the margin describes the names that are indented below it:
//!
//! 1. Their versions, with commas between. The first is the default, unless it begins with `@`.
//!    `GLIBC` stands for the C library's first version on this architecture.
//! 2. The Rust function behind them. `*` stands for the name itself, and `data` for a byte that is zero.
//! 3. For a function of `lacking` that fails: the feature that softroce does not have.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

struct Symbol<'a> {
    name: &'a str,
    version: &'a str,
    is_default: bool,
    target: &'a str,
    lacked: Option<&'a str>,
}

fn main() {
    println!("cargo::rerun-if-changed=symbols");
    let files = fs::read_dir("symbols").expect("the tables are beside build.rs");
    let tables: Result<Vec<_>, _> = files.map(|file| fs::read_to_string(file?.path())).collect();
    let tables = tables.expect("the tables are text");
    let mut symbols = Vec::from_iter(tables.iter().flat_map(|table| parse(table)));
    // A working function takes the place of a lacking one.
    symbols.sort_by_key(|it| (it.name, it.version, it.target.starts_with("lacking")));
    symbols.dedup_by_key(|it| (it.name, it.version));
    let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
    let script = out.join("versions.map");
    fs::write(&script, version_script(&symbols)).expect("OUT_DIR is writable");
    let exports = String::from_iter(symbols.iter().map(export));
    fs::write(out.join("exports.rs"), exports).expect("OUT_DIR is writable");

    // GNU ld refuses a second version script.
    let mut arguments = vec!["-fuse-ld=lld".to_owned()];
    arguments.extend(rust_lld().map(|folder| format!("-B{}", folder.display())));
    arguments.push(format!("-Wl,--version-script={}", script.display()));
    // The device's thread outlives a `dlclose`.
    arguments.push("-Wl,-soname,libibverbs.so.1,-z,nodelete".to_owned());
    for argument in arguments {
        println!("cargo::rustc-link-arg-cdylib={argument}");
    }
}

fn parse(table: &str) -> Vec<Symbol<'_>> {
    let (mut symbols, mut heading) = (Vec::new(), None);
    for line in table.lines().filter(|line| !line.starts_with('#')) {
        if !line.starts_with(' ') {
            heading = line.split_once(' ');
            continue;
        }
        let (versions, rest) = heading.expect("names follow a version and a function");
        let (target, lacked) = rest.split_once(' ').unzip();
        for (index, version) in versions.split(',').enumerate() {
            symbols.extend(line.split_whitespace().map(|name| Symbol {
                name,
                version: match version.trim_start_matches('@') {
                    "GLIBC" => architecture().first_glibc,
                    version => version,
                },
                is_default: index == 0 && !version.starts_with('@'),
                target: target.unwrap_or(rest),
                lacked,
            }));
        }
    }
    symbols
}

/// A call with no version, as in a program with a sanitizer, binds to the first one here: the C library's.
fn version_script(symbols: &[Symbol]) -> String {
    let mut versions = BTreeMap::<_, String>::new();
    for Symbol { name, version, .. } in symbols {
        *versions.entry(version).or_default() += &format!("    {name};\n");
    }
    let node = |(version, names)| format!("{version} {{\n  global:\n{names}}};\n");
    versions.into_iter().map(node).collect()
}

fn export(symbol: &Symbol) -> String {
    let Symbol { name, version, .. } = symbol;
    let label = format!("{name}_{}", version.replace('.', "_").to_lowercase());
    let at = if symbol.is_default { "@@" } else { "@" };
    let (section, kind, body) = match symbol.target {
        "data" => (".data", "object", ".byte 0".to_owned()),
        _ => (".text", "function", format!("{} {{}}", architecture().jump)),
    };
    let (operand, function) = match (symbol.target, symbol.lacked) {
        ("data", _) => Default::default(),
        (target, None) => {
            let function = target.replace('*', name);
            (format!("sym crate::{function}"), String::new())
        }
        (target, Some(lacked)) => (
            format!("sym {label}"),
            format!("extern \"C\" fn {label}() -> isize {{ {target}({name:?}, {lacked:?}) }}\n"),
        ),
    };
    format!(
        "{function}std::arch::global_asm!(\".pushsection {section}; .balign 4; .globl {label}; \
         .type {label}, %{kind}\", \"{label}: {body}\", \".size {label}, . - {label}\", \
         \".symver {label}, {name}{at}{version}\", \".popsection\", {operand});\n"
    )
}

struct Architecture {
    jump: &'static str,
    first_glibc: &'static str,
}

fn architecture() -> Architecture {
    let (jump, first_glibc) = match env::var("CARGO_CFG_TARGET_ARCH").as_deref() {
        Ok("x86_64") => ("jmp", "GLIBC_2.2.5"),
        Ok("aarch64") => ("b", "GLIBC_2.17"),
        Ok("riscv64") => ("tail", "GLIBC_2.27"),
        other => panic!("no jump instruction is known for the architecture {other:?}"),
    };
    Architecture { jump, first_glibc }
}

/// The folder of the lld that comes with Rust.
fn rust_lld() -> Option<PathBuf> {
    let rustc = env::var_os("RUSTC")?;
    let output = Command::new(rustc).arg("--print=sysroot").output().ok()?;
    let sysroot = String::from_utf8(output.stdout).ok()?;
    let folder = format!("lib/rustlib/{}/bin/gcc-ld", env::var("HOST").ok()?);
    Some(Path::new(sysroot.trim()).join(folder)).filter(|folder| folder.is_dir())
}
