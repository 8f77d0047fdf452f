//! What a row works with: the lab, a directory of its own, and programs on both sides.

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::lab::Lab;
use crate::process::{Process, build_dir};

/// One run of one row. Its thread is in the lab's namespace.
#[derive(Debug)]
pub struct Trial<'a> {
    pub lab: &'a Lab,
    dir: PathBuf,
    /// Each program's side and command line, and its log.
    logs: RefCell<Vec<(String, PathBuf)>>,
    notes: RefCell<Vec<String>>,
}

impl<'a> Trial<'a> {
    pub fn new(lab: &'a Lab, row: &str) -> Result<Trial<'a>> {
        let dir = build_dir()?.join("interop").join(row);
        if dir.exists() {
            fs::remove_dir_all(&dir)?;
        }
        fs::create_dir_all(&dir)?;
        Ok(Trial {
            lab,
            dir,
            logs: RefCell::default(),
            notes: RefCell::default(),
        })
    }

    /// A file in the row's directory, in which the programs of both sides start. The guest can
    /// only read there.
    pub fn file(&self, name: &str) -> PathBuf {
        self.dir.join(name)
    }

    /// Adds to what the table prints beside the result.
    pub fn note(&self, note: impl Into<String>) {
        self.notes.borrow_mut().push(note.into());
    }

    pub fn notes(&self) -> String {
        self.notes.borrow().join("; ")
    }

    /// Starts a program in the namespace; the product's are found by name. `line` is split at spaces.
    pub fn host(&self, line: &str) -> Result<Process> {
        let (program, arguments) = split(line)?;
        let built = build_dir()?.join(program);
        let mut command = self.lab.command();
        command.current_dir(&self.dir).arg("host");
        command.arg(if built.is_file() {
            &built
        } else {
            Path::new(program)
        });
        command.args(arguments);
        Process::start(program, command, self.new_log("host", line), None)
    }

    /// Starts a program in the guest. `line` is split at spaces.
    pub fn guest(&self, line: &str) -> Result<Process> {
        self.guest_under(line, "exec \"$@\"")
    }

    /// The same, again whenever it ends.
    pub fn guest_in_a_loop(&self, line: &str) -> Result<Process> {
        self.guest_under(line, "for _ in $(seq 200); do \"$@\"; done")
    }

    fn guest_under(&self, line: &str, script: &str) -> Result<Process> {
        let (program, arguments) = split(line)?;
        let pid_file = format!("/run/interop-{:x}.pid", fastrand::u64(..));
        let mut command = self.lab.command();
        let start = format!("echo $$ >{pid_file}; {script}");
        command.current_dir(&self.dir);
        command.args(["guest", "sh", "-c", &start, "sh", program]);
        command.args(arguments);
        let mut end = self.lab.command();
        let with_children = "kill -STOP $id; kill -9 $(cat /proc/$id/task/$id/children) $id";
        end.args([
            "guest",
            "sh",
            "-c",
            &format!("id=$(cat {pid_file}); {with_children}"),
        ]);
        Process::start(program, command, self.new_log("guest", line), Some(end))
    }

    /// Waits until a server in the guest listens on this port of RDMA-CM, or else of TCP.
    pub fn await_listener(&self, server: &mut Process, over_cm: bool, port: u16) -> Result<()> {
        let list: &[&str] = match over_cm {
            true => &["guest", "rdma", "resource", "show", "cm_id"],
            false => &["guest", "ss", "-ltn"],
        };
        let is_it = |line: &str| line.contains("LISTEN") && line.contains(&format!(":{port} "));
        server.wait_for("its listener", |_| {
            Ok(self.lab.control(list)?.lines().any(is_it).then_some(()))
        })
    }

    fn new_log(&self, side: &str, line: &str) -> PathBuf {
        let mut logs = self.logs.borrow_mut();
        let path = self.file(&format!("{:03}-{side}.log", logs.len() + 1));
        logs.push((format!("{side}: {line}"), path.clone()));
        path
    }

    /// The ends of the first log, which is usually the server's, and of the latest ones.
    pub fn log_tails(&self) -> String {
        const LATEST: usize = 4;
        const LINES: usize = 40;
        let logs = self.logs.borrow();
        let mut text = String::new();
        for (index, (title, path)) in logs.iter().enumerate() {
            if index == 0 || index + LATEST >= logs.len() {
                let log = fs::read(path).unwrap_or_default();
                let log = String::from_utf8_lossy(&log);
                let tail = log.lines().skip(log.lines().count().saturating_sub(LINES));
                text += &format!("--- {title}\n");
                text.extend(tail.map(|line| format!("  {line}\n")));
            }
        }
        format!("{text}--- all logs are in {}", self.dir.display())
    }
}

fn split(line: &str) -> Result<(&str, impl Iterator<Item = &str>)> {
    let mut words = line.split_whitespace();
    Ok((words.next().context("an empty command")?, words))
}
