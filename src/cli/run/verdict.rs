//! What `softroce run` says when the job has ended.

use crate::launch::job::{Job, Sign};

const MOST_LINES: usize = 20;

/// The options that bear on it.
#[derive(Debug)]
pub struct Verdict {
    is_quiet: bool,
    pub requires_traffic: bool,
}

impl Verdict {
    pub fn new(is_quiet: bool, requires_traffic: bool) -> Verdict {
        Verdict {
            is_quiet,
            requires_traffic,
        }
    }

    /// Prints it. False if the traffic that was required is missing.
    pub fn give(&self, job: &Job, has_failed: bool) -> bool {
        // A `softroce run` within another one is part of that job.
        if let Some(outer) = Job::current() {
            let signs = Sign::ALL.into_iter().filter(|sign| *sign != Sign::Failed);
            (signs.filter(|sign| job.has(*sign))).for_each(|sign| outer.note(sign));
        }
        let has = |sign| job.has(sign);
        let is_missing = self.requires_traffic && !has(Sign::Moved);
        let has_only_listed = has(Sign::Listed) && !has(Sign::UsedTcp) && !has(Sign::Allocated);
        let is_idle = is_missing || !(has(Sign::Moved) || has_only_listed || self.is_quiet);
        if has_failed || is_idle || has(Sign::Failed) {
            for line in summarise(&job.held()) {
                say(format_args!("earlier, and perhaps harmless: {line}"));
            }
        }
        if has(Sign::Refused) {
            // The failure has its own line, so all that is left to explain is our status.
            if is_missing && !has_failed {
                say(format_args!(
                    "error: --require-traffic: RDMA was tried, but no request succeeded"
                ));
            }
        } else if is_idle {
            let error = if is_missing { "error: " } else { "" };
            say(format_args!("{error}no RDMA traffic: {}", why_idle(has)));
        }
        !is_missing
    }
}

fn say(line: std::fmt::Arguments<'_>) {
    use std::io::Write;
    // Its reader may have gone with the program.
    _ = std::io::stderr().write_all(format!("softroce: {line}\n").as_bytes());
}

fn why_idle(has: impl Fn(Sign) -> bool) -> &'static str {
    if has(Sign::Connected) {
        "a QP was connected, but nothing was sent on it, or nothing reached the peer. \
         The program may have used another transport, such as TCP or shared memory"
    } else if has(Sign::Allocated) || has(Sign::Opened) {
        "the program opened softroce0, but no QP was connected. \
         It may have found no peer, or have used another transport, such as TCP or shared memory"
    } else if has(Sign::Listed) {
        "the program listed the devices, but never opened softroce0. \
         It may ask for another device by name, or have fallen back to TCP"
    } else {
        "the program never loaded libibverbs or librdmacm, or never called them. \
         It may be built without RDMA, be linked statically, or start its workers with a cleared environment"
    }
}

/// The last line of each kind. Lines that differ only in their numbers are of one kind.
fn summarise(held: &str) -> Vec<String> {
    let mut kinds: Vec<(String, &str, usize)> = Vec::new();
    for line in held.lines().rev() {
        let words = line.split(' ');
        let kind = String::from_iter(words.filter(|word| !word.contains(char::is_numeric)));
        match kinds.iter().position(|(known, ..)| *known == kind) {
            Some(index) => kinds[index].2 += 1,
            None if kinds.len() < MOST_LINES => kinds.push((kind, line, 0)),
            None => {}
        }
    }
    let text = |(_, line, more): (String, &str, usize)| match more {
        0 => line.to_owned(),
        _ => format!("{line} (and {more} more like it)"),
    };
    kinds.into_iter().rev().map(text).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_held_line_of_each_kind_is_shown_in_order() {
        let held = "inline is 4096\nQP 0x00ab1f is gone\nno ECE\ninline is 2048\nQP 0x01 is gone\n";
        let expected = [
            "no ECE",
            "inline is 2048 (and 1 more like it)",
            "QP 0x01 is gone (and 1 more like it)",
        ];
        assert_eq!(summarise(held), expected);
    }
}
