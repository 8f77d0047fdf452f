//! The catalogue of rules and causes, as answers, as a list and as docs/rules.md.

use std::io::{self, Write};

use super::Answer;
use crate::rules::{Cause, Rule};

fn causes_of(rule: Rule) -> impl Iterator<Item = Cause> {
    (Cause::ALL.iter().copied()).filter(move |cause| cause.entry().rules.contains(&rule))
}

/// A cause that breaks several rules is listed under the first.
fn listed_under(rule: Rule) -> impl Iterator<Item = Cause> {
    causes_of(rule).filter(move |cause| cause.entry().rules.first() == Some(&rule))
}

pub fn identifiers() -> impl Iterator<Item = &'static str> {
    let rules = Rule::ALL.iter().map(|rule| rule.id());
    rules.chain(Cause::ALL.iter().map(|cause| cause.id()))
}

pub fn answer(id: &str) -> Option<Answer> {
    (Rule::from_id(id).map(of_rule)).or_else(|| Cause::from_id(id).map(of_cause))
}

fn of_rule(rule: Rule) -> Answer {
    let entry = rule.entry();
    let answer = Answer::new(format!("{}[{rule}]", entry.severity), entry.summary)
        .line("effect", entry.effect)
        .advice(entry.fix);
    let answer = (rule.basis().iter()).fold(answer, |answer, basis| answer.line("basis", basis));
    let width = causes_of(rule)
        .map(|cause| cause.id().len())
        .max()
        .unwrap_or(0);
    causes_of(rule).fold(answer, |answer, cause| {
        answer.line(
            "causes",
            format!("{cause:width$}  {}", cause.entry().summary),
        )
    })
}

fn of_cause(cause: Cause) -> Answer {
    let entry = cause.entry();
    let effect = entry.rules.first().filter(|_| entry.rules.len() == 1);
    Answer::new(format!("cause[{cause}]"), sentence(entry.summary))
        .line("effect", effect.map_or("", |rule| rule.entry().effect))
        .rules(entry.rules)
        .advice(entry.fix)
}

pub fn sentence(clause: &str) -> String {
    let mut letters = clause.chars();
    let first = letters.next().map(|first| first.to_ascii_uppercase());
    first.into_iter().chain(letters).chain(['.']).collect()
}

pub fn write_list(out: &mut dyn Write) -> io::Result<()> {
    let width = identifiers().map(str::len).max().unwrap_or(0);
    for &rule in Rule::ALL {
        let entry = rule.entry();
        writeln!(
            out,
            "{rule:width$}    {:7}  {}",
            entry.severity, entry.summary
        )?;
        for cause in listed_under(rule) {
            writeln!(
                out,
                "  {cause:width$}  cause    {}",
                sentence(cause.entry().summary)
            )?;
        }
    }
    writeln!(
        out,
        "\n`softroce explain ID` says more about each. It also takes a completion status, a vendor error, a NAK\n\
         syndrome, a CM reject reason, a counter's name or a pasted error message; `-` reads standard input."
    )
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::rules::{Basis, Severity};

    const INTRODUCTION: &str = "# Rules and causes

A finding has a **rule**, which is what was broken, and may have **causes**: mistakes that were tested and that explain it.
An identifier never changes. `softroce explain ID` prints any entry of this page.

`softroce explain` also takes what a verbs program or its host shows, as arguments or on standard input, and names the rules
that lead to it. A statement without a source or a measurement is marked `unverified`. The exit status is 2 if nothing is
recognised.

| Kind | Examples |
|---|---|
| Completion status | `status=10`, `IBV_WC_REM_ACCESS_ERR`, `remote access error` |
| mlx5 vendor error or completion dump | `vendor_err=136`, `00000000 00008813 08000143 0000fed0` |
| Syndrome or CM reject reason | `nak 0x62`, `rnr 0x2c`, `reject 8` |
| mlx5 or rxe counter | `out_of_sequence`, `rcvd_rnr_err` |
| A line from perftest, pingpong, rping, UCX or NCCL | `Failed to modify QP to RTR`, `Failed status 12: wr_id 0 syndrom 0x81` |

| Severity | Means |
|---|---|
| error | A correct peer would refuse it, or a connection failed |
| warning | It works, but is likely a mistake or may not work with every peer |
| note | Normal on a network, or something that could not be checked |

The severity given for a rule is its usual one; a cause may raise it.

Each rule lists its **basis**, which is one or more of these:

| Basis | Means |
|---|---|
| Specification | A clause of the InfiniBand Architecture Specification, volume 1, unless an RFC is named. `C9-36` and `o9-66` are compliance statements of chapter 9, and `CA17-22` is one of annex A17, RoCEv2 |
| Linux | A function of Linux 6.12. rxe is its software RoCE driver, and qib an InfiniBand driver with its own RC transport |
| Tested against rxe | A [hand-made case](interop.md#hand-made-packets) to which rxe and softroce respond alike |
| Recorded ConnectX | What public captures of ConnectX NICs show. Nothing has been tested against a live one |
| softroce's own | No outside source demands it: advice, a limit of the program, or a statement about the capture |

The clause numbers are second-hand, and were not checked against volume 1 itself. Each names the source that cites it:

| Source | Is |
|---|---|
| rxe | The comments in `drivers/infiniband/sw/rxe` of Linux 6.12 |
| Rocev2_Learning | Study notes in Chinese on release 1.4 of the specification: the GitHub repository `percyff-go/Rocev2_Learning` at commit 4f1a824, folders `01-packet-format` and `02-transport` |
| smoltcp | The comments in `src/socket/udp.rs` of the smoltcp crate |

This page is generated from `crates/proto/src/rules/catalogue` by `UPDATE_DOCS=1 cargo test --lib rules_page`.
";

    fn page() -> String {
        let mut page = INTRODUCTION.to_owned();
        for &rule in Rule::ALL {
            let entry = rule.entry();
            page += &format!(
                "\n## `{rule}` ({})\n\n{} {}\n\n**Fix.** {}\n\n**Basis.**\n",
                entry.severity, entry.summary, entry.effect, entry.fix
            );
            for basis in rule.basis() {
                page += &format!("- {basis}\n");
            }
            if causes_of(rule).next().is_some() {
                page += "\n| Cause | Mistake | Fix |\n|---|---|---|\n";
            }
            for cause in causes_of(rule) {
                let (summary, fix) = (sentence(cause.entry().summary), cause.entry().fix);
                page += &format!("| `{cause}` | {summary} | {fix} |\n");
            }
        }
        page
    }

    #[test]
    fn rules_page_is_up_to_date() {
        let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/rules.md");
        if std::env::var_os("UPDATE_DOCS").is_some() {
            std::fs::write(&path, page()).unwrap();
        }
        assert!(
            std::fs::read_to_string(path)
                .unwrap()
                .lines()
                .eq(page().lines()),
            "docs/rules.md is out of date; rewrite it with: UPDATE_DOCS=1 cargo test --lib rules_page"
        );
    }

    #[test]
    fn every_rule_has_a_basis_and_its_cases_agree_with_rxe() {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/probe/cases");
        let files = std::fs::read_dir(folder).unwrap();
        let cases: String = files
            .map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap())
            .collect();
        for &rule in Rule::ALL {
            assert!(!rule.basis().is_empty(), "{rule}");
            for basis in rule.basis() {
                let Basis::Case(name) = basis else { continue };
                let case = (cases.split("\ncase "))
                    .find(|case| case.lines().next() == Some(name))
                    .unwrap_or_else(|| panic!("{rule}: there is no case {name}"));
                assert!(
                    !case.contains("differs:") && !case.contains("not-on-rxe:"),
                    "{rule}: {case}"
                );
                // A note is not a verdict, so its case need not cite it. Nor is a responder's mistake.
                assert!(
                    case.contains(rule.id())
                        || rule.entry().severity == Severity::Note
                        || rule.id().starts_with("responder."),
                    "{rule}: {case}"
                );
            }
        }
    }

    #[test]
    fn every_identifier_is_listed_once_and_answered_alone() {
        let mut list = Vec::new();
        write_list(&mut list).unwrap();
        let list = String::from_utf8(list).unwrap();
        for id in identifiers() {
            let listed = list
                .lines()
                .filter(|line| line.split_whitespace().next() == Some(id));
            assert_eq!(listed.count(), 1, "{id}");
            let answers = crate::report::explain::answers(&id.to_uppercase()).unwrap();
            assert_eq!(answers, [answer(id).unwrap()]);
        }
    }
}
